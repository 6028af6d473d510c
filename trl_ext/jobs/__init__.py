"""What the commands `train`, `check`, `eval` and `collect` do with a recipe. Start at `job.py`."""
