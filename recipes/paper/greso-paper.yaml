# GRESO (arXiv 2506.02177). The authors' 7B script: the model, the plugin's defaults, the batch, the length, the
# learning rate and 1,000 batches.
# Ours: the held-out set, and DAPO-Math alone for their mixture of it with MATH.
extends: paper-base-dapo
output_dir: runs/greso-paper
plugins: [greso]

model_name_or_path: Qwen/Qwen2.5-Math-7B
max_completion_length: 2560
generation_batch_size: 2048 # 256 prompts, in updates of 64
gradient_accumulation_steps: 16
max_steps: 4000
