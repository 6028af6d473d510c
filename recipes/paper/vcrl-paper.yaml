# VCRL (arXiv 2509.19803). Second-hand: the model, the data, the plugin's defaults and the steps. Unverified: the
# batch.
# Ours: the length, the learning rate and the held-out set.
extends: paper-base-dapo
output_dir: runs/vcrl-paper
plugins: [vcrl]

model_name_or_path: Qwen/Qwen3-4B-Base
loss_type: grpo
max_completion_length: 4096
num_generations: 16
generation_batch_size: 2048 # 128 prompts, in one update
gradient_accumulation_steps: 64
max_steps: 500
