# CLPO (arXiv 2509.25004). From the authors' script: the model, the KL weight, and 64 prompts of 4 rollouts.
extends: base
output_dir: runs/clpo
plugins: [clpo]

model_name_or_path: Qwen/Qwen3-8B
num_generations: 4
beta: 0.001
