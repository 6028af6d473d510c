"""One training run from start to end: its steps, its micro-batches, the loss, and what it records."""
