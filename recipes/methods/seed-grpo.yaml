# SEED-GRPO (arXiv 2505.12346), on Dr. GRPO as in the paper. Second-hand.
extends: base
output_dir: runs/seed-grpo
plugins: [seed-grpo]

loss_type: dr_grpo
scale_rewards: none
beta: 0
