# RISE (arXiv 2505.13445). From the authors' script: the share verified, the group, the KL weight and the learning rate.
extends: base
output_dir: runs/rise
plugins: [rise]

model_name_or_path: Qwen/Qwen2.5-3B
beta: 0.01
learning_rate: 5e-7
