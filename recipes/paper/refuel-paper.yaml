# REFUEL (arXiv 2410.04612). The authors' online setting: eta, 32 pairs an update, four passes over each batch, and the
# learning rate.
# Ours: all else. The task `routes` stands in for their dialogues and reward model, and Qwen for their Llama 3, whose
# template has no tools.
extends: paper-base-routes
output_dir: runs/refuel-paper
plugins: [refuel]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
learning_rate: 3e-7
num_iterations: 4
num_generations: 2
generation_batch_size: 32 # 16 prompts, in one update
gradient_accumulation_steps: 1
max_steps: 800
