"""Runs the trainings of `trl-ext compare`, each in a child process, and reuses those that have finished."""
