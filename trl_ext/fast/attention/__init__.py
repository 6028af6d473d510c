"""Attention over rows that share their beginnings, in which each pair of a query and a key is met once."""
