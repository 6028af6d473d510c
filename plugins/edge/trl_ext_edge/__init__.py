"""EDGE-GRPO plugins for trl-ext."""
