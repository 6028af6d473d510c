# Reflect, Retry, Reward (arXiv 2505.24726). Second-hand: the model, 256 rows a batch, the learning rate and its
# schedule, beta and the steps.
# Ours: the group and the length. MATH stands in for Countdown and APIGen, whose verifiers we do not ship.
extends: paper-base
output_dir: runs/reflect-retry-paper
plugins:
  - reflect-retry: {train_attempts: false}

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
loss_type: grpo
beta: 0.001
learning_rate: 5e-7
lr_scheduler_type: cosine
warmup_steps: 0.03
max_completion_length: 1024
generation_batch_size: 256 # 32 prompts, in one update
gradient_accumulation_steps: 8
max_steps: 1750
