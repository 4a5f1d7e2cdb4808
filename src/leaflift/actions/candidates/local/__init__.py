"""The local search, for an ensemble whose moves are too many for the exact search."""
