"""Fitting trees, forests and boosted trees to a sample of customers."""
