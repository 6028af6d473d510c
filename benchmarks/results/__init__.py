"""Regenerates the tables and the picture of docs/results.md."""
