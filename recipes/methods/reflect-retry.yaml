# Reflect, Retry, Reward (arXiv 2505.24726). Second-hand: everything below but output_dir. Its group size is unknown.
# Unlike the paper, the plugin trains on the first attempts too.
extends: base
output_dir: runs/reflect-retry
plugins: [reflect-retry]

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
loss_type: grpo
beta: 0.001
learning_rate: 5e-7
lr_scheduler_type: cosine
warmup_steps: 0.03
max_steps: 1750
