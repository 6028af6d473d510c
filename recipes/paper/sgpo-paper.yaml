# SGPO (arXiv 2505.11595). Second-hand: 7B is one of the paper's sizes. Unverified: the plugin's defaults.
# Ours: all else. The judge is the initial model, on the first GPU; to serve a better one, see docs/critics.md.
extends: paper-base
output_dir: runs/sgpo-paper
plugins: [sgpo]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
generation_batch_size: 256 # 32 prompts, in one update
gradient_accumulation_steps: 8
num_train_epochs: 1
vllm_gpu_memory_utilization: 0.45 # the judge is beside it
