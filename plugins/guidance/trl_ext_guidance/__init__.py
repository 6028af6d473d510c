"""Plugins that train on reference solutions as well as the policy's own rollouts."""
