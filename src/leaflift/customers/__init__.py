"""Customer rows as a SQL relation, and the checks on them."""
