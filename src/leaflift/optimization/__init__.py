"""Combinatorial optimization in memory, with NumPy and SciPy only."""
