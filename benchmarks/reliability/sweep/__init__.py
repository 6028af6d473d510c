"""The default fast paths against stock TRL, on every causal architecture of transformers."""
