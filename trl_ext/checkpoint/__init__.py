"""Saves, verifies and resumes checkpoints."""
