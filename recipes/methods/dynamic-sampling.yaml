# DAPO (arXiv 2503.14476). From the 32B script: everything below but output_dir and the micro-batch.
# DAPO's length penalty is left out: TRL's get_soft_overlong_punishment has other lengths in a recipe.
extends: base
output_dir: runs/dynamic-sampling
plugins:
  - dynamic-sampling: {max_rounds: 10, prompts_per_round: 1536}

model_name_or_path: Qwen/Qwen2.5-32B
loss_type: dapo
beta: 0
epsilon: 0.2
epsilon_high: 0.28
num_generations: 16
max_completion_length: 20480
generation_batch_size: 8192 # 512 prompts, in updates of 32
per_device_train_batch_size: 1
gradient_accumulation_steps: 512 # on one GPU; divide it by the number of GPUs
