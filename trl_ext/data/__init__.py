"""Loads the training and held-out datasets that a recipe names."""
