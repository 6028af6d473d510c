# History resampling (SRPO, arXiv 2504.14286). Second-hand: everything below but output_dir and the epochs.
extends: base
output_dir: runs/history-resampling
plugins: [history-resampling]

model_name_or_path: Qwen/Qwen2.5-32B
loss_type: dapo
beta: 0
num_generations: 32
generation_batch_size: 8192 # 256 prompts
gradient_accumulation_steps: 2048 # on one GPU; divide it by the number of GPUs
num_train_epochs: 3 # it acts between epochs
