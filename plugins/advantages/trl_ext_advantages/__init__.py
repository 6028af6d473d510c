"""Advantage estimators for trl-ext."""
