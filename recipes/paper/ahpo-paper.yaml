# AHPO (MM-HELIX, arXiv 2510.08540). The paper's: the plugin's defaults, the batch, no KL and the loss.
# Ours: all else. MATH's solutions and a text model stand in for Qwen2.5-VL-7B on their puzzles, whose verifiers we do
# not ship.
extends: paper-base
output_dir: runs/ahpo-paper
plugins: [ahpo]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
loss_type: dapo # one normaliser over expert and sampled tokens
num_generations: 5
generation_batch_size: 640 # 128 prompts, in one update
gradient_accumulation_steps: 20
