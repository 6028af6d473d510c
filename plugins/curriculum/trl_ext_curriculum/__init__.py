"""Curriculum plugins for trl-ext."""
