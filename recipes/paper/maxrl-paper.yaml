# MaxRL (arXiv 2602.02710). The authors' Qwen3 script: the model, POLARIS, the batch, the length, the learning rate,
# the gradient's norm, the loss and the epochs.
# Ours: the held-out set, and 8 GPUs for their 32.
extends: paper-base
output_dir: runs/maxrl-paper
plugins: [maxrl]

model_name_or_path: Qwen/Qwen3-4B-Base
dataset_name: POLARIS-Project/Polaris-Dataset-53K
answer_column: answer
loss_type: dapo
max_grad_norm: 0.3
max_completion_length: 4096
num_generations: 16
generation_batch_size: 4096 # 256 prompts, in one update
gradient_accumulation_steps: 128
num_train_epochs: 5
