# AHPO (MM-HELIX, arXiv 2510.08540), which the paper uses on images. From it: all below but the data and output_dir.
extends: base
output_dir: runs/ahpo
plugins: [ahpo]
solution_column: answer # GSM8K's answers are worked solutions

loss_type: dapo # one normaliser over expert and sampled tokens
scale_rewards: group
beta: 0
num_generations: 5
generation_batch_size: 640 # 128 prompts
gradient_accumulation_steps: 160 # on one GPU; divide it by the number of GPUs
