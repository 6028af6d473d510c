# A*-PO (arXiv 2505.20686). From the authors' MATH script: one rollout a prompt, the entropy bonus, and
# 256 rows in two updates.
extends: base
output_dir: runs/a-star-po
plugins: [a-star-po]

num_generations: 1
entropy_coef: 0.001
beta: 0
gradient_accumulation_steps: 32 # on one GPU; divide it by the number of GPUs
