"""Deploys campaigns with a randomized control group, and measures their effects."""
