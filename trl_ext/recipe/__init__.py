"""Reading a recipe: its YAML, its keys, and the data, rewards and launcher that it names."""
