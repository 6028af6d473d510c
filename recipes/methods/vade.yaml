# VADE (arXiv 2511.18902). Our sources give none of its training settings, except that the loss is GRPO's.
extends: base
output_dir: runs/vade
plugins: [vade]

loss_type: grpo
max_steps: 200 # VADE has no epochs
