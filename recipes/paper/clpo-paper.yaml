# CLPO (arXiv 2509.25004). The authors' script: the model, the plugin's defaults, the batch, the length, the learning
# rate and its warm-up, beta, the epoch, and AIME 2024.
# Ours: the training data, which the script does not name.
extends: paper-base-dapo
output_dir: runs/clpo-paper
plugins: [clpo]

model_name_or_path: Qwen/Qwen3-8B
beta: 0.001
warmup_steps: 80 # 10 batches
max_completion_length: 8192
num_generations: 4
generation_batch_size: 256 # 64 prompts, in updates of 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
num_train_epochs: 1
vllm_gpu_memory_utilization: 0.3 # the reference model is gathered whole beside it
vllm_tensor_parallel_size: 2
