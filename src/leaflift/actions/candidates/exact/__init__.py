"""The exact search for an ensemble's moves, by partial evaluation in wide rows."""
