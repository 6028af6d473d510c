# A curriculum that follows no paper, shown on the proving ground, whose prompts have a level.
extends: proving-ground
output_dir: runs/easy-to-hard
plugins:
  - easy-to-hard: {column: level}
