# BAPO (arXiv 2510.18927). The authors' example: the batch and its two passes, the length, the optimiser and its
# warm-up, the loss, 1,000 batches and 8 GPUs. The search is their code's default, and AIME 2024 one of their tests.
# Ours: the model and the training data, which the example does not name.
extends: paper-base-dapo
output_dir: runs/bapo-paper
plugins: [bapo]

model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
loss_type: bnpo
weight_decay: 0.1
warmup_steps: 0.1
max_completion_length: 8192
num_iterations: 2
num_generations: 16
generation_batch_size: 4096 # 256 prompts, in updates of 64
gradient_accumulation_steps: 32
max_steps: 8000
vllm_gpu_memory_utilization: 0.55
