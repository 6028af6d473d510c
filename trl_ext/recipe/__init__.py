"""Turns a recipe's YAML into validated settings, and loads the rewards, tools and launcher that the recipe names."""
