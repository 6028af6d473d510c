# RLOO (arXiv 2402.14740), as near as GRPO's loss comes to TRL's RLOOTrainer: with one update for each batch and no
# KL penalty, the two give the same update.
extends: base
output_dir: runs/rloo
plugins: [rloo]

loss_type: luspo # a sum over tokens, and a mean over rows
beta: 0
