# ExPO (arXiv 2507.02834). Second-hand: the model, and the default weight.
extends: base
output_dir: runs/expo
plugins: [expo]

model_name_or_path: Qwen/Qwen2.5-3B-Instruct
