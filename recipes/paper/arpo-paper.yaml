# ARPO's replay (arXiv 2505.16282). The authors' script: the plugin's defaults, the batch, the clips, the loss and the
# epochs.
# Ours: all else. The task `routes` and a text model stand in for OSWorld and UI-TARS-1.5-7B.
extends: paper-base-routes
output_dir: runs/arpo-paper
plugins: [arpo]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
loss_type: grpo # the token mean of one trajectory
epsilon: 0.2
epsilon_high: 0.3
delta: 3 # the dual clip
generation_batch_size: 128 # 16 prompts, in one update
gradient_accumulation_steps: 4
num_train_epochs: 15
