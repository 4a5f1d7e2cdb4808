"""Compiles models and user expressions to sqlglot trees, without a database connection."""
