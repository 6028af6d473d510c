# SPARK (arXiv 2509.22624). From the authors' 7B script: 64 prompts of 8 rollouts, the KL weight and the learning rate.
extends: base
output_dir: runs/spark
plugins: [spark]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
generation_batch_size: 512
gradient_accumulation_steps: 128 # on one GPU; divide it by the number of GPUs
beta: 0.001
learning_rate: 5e-7
