"""From a recipe file to a trainer."""
