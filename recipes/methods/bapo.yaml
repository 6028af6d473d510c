# BAPO (arXiv 2510.18927). From the authors' example: the search, the loss, and eight updates for each generation.
extends: base
output_dir: runs/bapo
plugins: [bapo]

loss_type: bnpo
beta: 0
gradient_accumulation_steps: 8 # on one GPU; divide it by the number of GPUs
