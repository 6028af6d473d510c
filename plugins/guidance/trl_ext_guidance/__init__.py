"""Plugins that put reference solutions beside the policy's own rollouts."""
