# DAPO (arXiv 2503.14476). The authors' 32B script: the model, the training and held-out data, the rounds, the batch,
# the length, the optimiser and its warm-up, the clip and the loss.
# Ours: the steps, and 32 GPUs for their 128. Their penalty on long completions is left out.
extends: paper-base-dapo
output_dir: runs/dynamic-sampling-paper
plugins:
  - dynamic-sampling: {max_rounds: 10, prompts_per_round: 1536}

model_name_or_path: Qwen/Qwen2.5-32B
loss_type: dapo
epsilon: 0.2
epsilon_high: 0.28
weight_decay: 0.1
warmup_steps: 160 # 10 batches
max_completion_length: 20480
num_generations: 16
generation_batch_size: 8192 # 512 prompts, in updates of 32
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
max_steps: 4800
num_machines: 4
num_processes: 32
vllm_tensor_parallel_size: 4
