"""Scores, gains, profit curves and drift."""
