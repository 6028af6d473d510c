# SEED-GRPO (arXiv 2505.12346). Second-hand: the plugin's defaults, on Dr. GRPO.
# Ours: all else. Our sources name neither the model nor the data.
extends: paper-base
output_dir: runs/seed-grpo-paper
plugins: [seed-grpo]

model_name_or_path: Qwen/Qwen2.5-Math-7B
loss_type: dr_grpo
scale_rewards: none
max_completion_length: 3072
