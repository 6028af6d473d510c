"""Checks that run before any weights are loaded."""
