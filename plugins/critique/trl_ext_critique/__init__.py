"""Critique plugins for trl-ext."""
