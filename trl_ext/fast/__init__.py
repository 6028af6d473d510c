"""Work that cannot change the gradient, and how to skip it."""
