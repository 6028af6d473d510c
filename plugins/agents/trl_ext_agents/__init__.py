"""Turn-level credit assignment plugins for trl-ext."""
