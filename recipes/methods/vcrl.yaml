# VCRL (arXiv 2509.19803). Second-hand or unverified: the plugin's defaults, and everything below but output_dir.
extends: base
output_dir: runs/vcrl
plugins: [vcrl]

model_name_or_path: Qwen/Qwen3-4B-Base
loss_type: grpo
num_generations: 16
generation_batch_size: 2048 # 128 prompts
gradient_accumulation_steps: 512 # on one GPU; divide it by the number of GPUs
max_steps: 500
