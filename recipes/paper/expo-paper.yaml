# ExPO (arXiv 2507.02834). Second-hand: the model, MATH, and the plugin's default weight.
# Ours: all else.
extends: paper-base
output_dir: runs/expo-paper
plugins: [expo]

model_name_or_path: Qwen/Qwen2.5-3B-Instruct
eval_by: [level] # the paper's gain is on the hardest
