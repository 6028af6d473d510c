"""Other ways from rewards to advantages."""
