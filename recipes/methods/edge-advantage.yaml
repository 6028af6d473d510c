# EDGE-GRPO's advantage (arXiv 2507.21848). From the authors' script: everything below but output_dir.
extends: base
output_dir: runs/edge-advantage
plugins: [edge-advantage]

reward_funcs: [math_answer, answer_format]
loss_type: grpo
scale_rewards: group
beta: 0
epsilon: 0.2
temperature: 0.6
generation_batch_size: 8 # one prompt a step
per_device_train_batch_size: 1
gradient_accumulation_steps: 8 # on one GPU; divide it by the number of GPUs
