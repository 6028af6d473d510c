"""Losses in place of the clipped surrogate."""
