# Clip-Cov (arXiv 2505.22617). The authors' 7B script: the model, the training and held-out data, the plugins' options,
# the batch, the length, the learning rate, the clip and the loss.
# Ours: the steps, 8 GPUs for their 32, and micro-batches of 4 rows where they count tokens.
extends: paper-base-dapo
output_dir: runs/clip-cov-paper
plugins:
  - dynamic-sampling: {prompts_per_round: 768} # the authors filter out uniform groups
  - clip-cov: {ratio: 2e-4, lower: 1, upper: 5, scope: micro_batch}

model_name_or_path: Qwen/Qwen2.5-7B
loss_type: bnpo # the token mean of each micro-batch
epsilon: 1
epsilon_high: 1
max_completion_length: 8192
generation_batch_size: 2048 # 256 prompts, in updates of 32
gradient_accumulation_steps: 8
max_steps: 2400
vllm_gpu_memory_utilization: 0.55
