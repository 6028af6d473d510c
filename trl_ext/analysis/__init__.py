"""Run folders, and the statistics on them. Nothing here imports torch or TRL."""
