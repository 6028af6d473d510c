# Clip-Cov (arXiv 2505.22617). From the 7B script: everything below but output_dir and the micro-batch.
extends: base
output_dir: runs/clip-cov
plugins:
  - dynamic-sampling # the authors filter out uniform groups
  - clip-cov: {ratio: 2e-4, lower: 1, upper: 5, scope: micro_batch}

model_name_or_path: Qwen/Qwen2.5-7B
loss_type: bnpo # the token mean of each micro-batch
scale_rewards: group
beta: 0
epsilon: 1
epsilon_high: 1
generation_batch_size: 2048 # 256 prompts, in updates of 32
per_device_train_batch_size: 16
gradient_accumulation_steps: 16 # on one GPU; divide it by the number of GPUs
