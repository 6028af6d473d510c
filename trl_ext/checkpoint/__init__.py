"""Saves, verifies and resumes checkpoints. The files and keys that these modules write are a stored format."""
