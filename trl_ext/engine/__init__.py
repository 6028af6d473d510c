"""Finds plugins and runs their hooks. Nothing here imports TRL or names a method."""
