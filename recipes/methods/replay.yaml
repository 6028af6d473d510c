# RePO (arXiv 2506.09340). From the authors' script: the plugin's defaults, and everything below but output_dir.
extends: base
output_dir: runs/replay
plugins: [replay]

loss_type: grpo
scale_rewards: group
beta: 0
epsilon: 0.2
temperature: 1
num_train_epochs: 3 # replay starts in the third; the paper has 1,024 prompts, whose rollouts fit in the buffer
