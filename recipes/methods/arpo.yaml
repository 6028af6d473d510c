# ARPO's replay (arXiv 2505.16282), which the authors use on a GUI agent. From their script: all below but output_dir.
extends: base
output_dir: runs/arpo
plugins: [arpo]

loss_type: grpo # the token mean of one trajectory
beta: 0
epsilon: 0.2
epsilon_high: 0.3
delta: 3 # the dual clip
generation_batch_size: 128 # 16 tasks
gradient_accumulation_steps: 32 # on one GPU; divide it by the number of GPUs
num_train_epochs: 15
