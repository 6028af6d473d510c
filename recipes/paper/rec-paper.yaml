# REC (arXiv 2509.24203): the one-sided clip without importance weights, in its wide setting. The authors' example:
# GSM8K, 96 prompts an update, new samples every 20 steps, the length, the learning rate, the loss, the steps and 8
# GPUs. The model is second-hand.
# The plugin's page lists the other variants.
extends: paper-base-gsm8k
output_dir: runs/rec-paper
plugins:
  - rec: {clip_mode: one-side, epsilon_low: 0.6, epsilon_high: 2}

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
loss_type: bnpo
scale_rewards: none
generation_batch_size: 15360 # 1,920 prompts, in updates of 96
gradient_accumulation_steps: 24
max_steps: 100
