"""Carrying a recipe out: its last checks, its model, and training, evaluating or collecting."""
