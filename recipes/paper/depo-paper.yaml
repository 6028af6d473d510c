# DEPO's online filter (arXiv 2509.01321). Second-hand: the model. Unverified: the plugin's defaults.
# Ours: all else. The paper trains on a fifth of its data, chosen beforehand; that selection is not built.
extends: paper-base-dapo
output_dir: runs/depo-paper
plugins: [depo]

model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
max_completion_length: 8192
generation_batch_size: 2048 # 256 prompts, in one update
per_device_train_batch_size: 2
gradient_accumulation_steps: 128
num_train_epochs: 10 # the batch shrinks by a twentieth in each epoch after the second
