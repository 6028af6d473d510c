"""Generates rollouts and computes their rewards."""
