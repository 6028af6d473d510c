"""Regenerates the tables in README.md here, and the summary tables and the picture in docs/results.md."""
