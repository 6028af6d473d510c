"""Run folders, and statistics on them."""
