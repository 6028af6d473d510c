# PIPO on GRPO (arXiv 2604.00860). The authors' maths configuration: the training and held-out data, the plugin's
# defaults, the batch, the length, the sampling, the learning rate, beta, the epochs and 8 GPUs.
# Ours: this model, where they name a Qwen of 4B.
extends: paper-base
output_dir: runs/pipo-paper
plugins: [pipo]

model_name_or_path: Qwen/Qwen3-4B-Base
beta: 0.001
temperature: 0.7
top_p: 0.95
max_completion_length: 4096
generation_batch_size: 1024 # 128 prompts, in updates of 64
gradient_accumulation_steps: 16
vllm_gpu_memory_utilization: 0.5
