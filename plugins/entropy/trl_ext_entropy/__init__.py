"""Entropy-control plugins for trl-ext."""
