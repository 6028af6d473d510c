# History resampling (SRPO, arXiv 2504.14286). Second-hand: the model, the batch, the learning rate, the loss, and AIME
# 2024.
# Ours: the length and the epochs. DAPO-Math stands in for their own mixture of maths and code.
extends: paper-base-dapo
output_dir: runs/history-resampling-paper
plugins: [history-resampling]

model_name_or_path: Qwen/Qwen2.5-32B
loss_type: dapo
max_completion_length: 10240
num_generations: 32
generation_batch_size: 8192 # 256 prompts, in one update
per_device_train_batch_size: 1
gradient_accumulation_steps: 256
num_train_epochs: 5 # it acts between epochs
num_machines: 4
num_processes: 32
vllm_tensor_parallel_size: 4
