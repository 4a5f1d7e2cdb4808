"""Candidate generators: the moves of a tree, of an ensemble and of an offers table."""
