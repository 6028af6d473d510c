# VADE (arXiv 2511.18902). Second-hand: the loss. Unverified: the plugin's defaults.
# Ours: all else. MATH and a text model stand in for the paper's tasks on images.
extends: paper-base
output_dir: runs/vade-paper
plugins: [vade]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
loss_type: grpo
max_steps: 300 # VADE has no epochs
