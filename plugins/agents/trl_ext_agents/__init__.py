"""Credit for the turns of an episode."""
