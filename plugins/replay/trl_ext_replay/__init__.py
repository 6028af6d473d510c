"""Replay plugins for trl-ext."""
