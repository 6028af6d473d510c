"""Times and memory, beside stock TRL's."""
