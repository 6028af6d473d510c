# REC (arXiv 2509.24203): the one-sided clip without importance weights, in its wide setting. The model and the loss
# are the authors'; four updates for each batch are our own choice. The plugin's page lists the other variants.
extends: base
output_dir: runs/rec
plugins:
  - rec: {clip_mode: one-side, epsilon_low: 0.6, epsilon_high: 2}

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
loss_type: bnpo
scale_rewards: none
beta: 0
gradient_accumulation_steps: 16 # on one GPU; divide it by the number of GPUs
