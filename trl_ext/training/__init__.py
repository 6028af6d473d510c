"""One training run from start to end. Read `step.py` first: it follows one batch from generation to the gradient."""
