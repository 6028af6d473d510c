# HBPO (arXiv 2507.15844). From the paper and its code: the budgets, the group, the length, the clip and the loss.
# The prefix opens a <think> tag, so use a reasoning model. Unlike the paper, the plugin adds no intra-budget advantage.
extends: base
output_dir: runs/hbpo
plugins:
  - hbpo: {budgets: [512, 1024, 2048, 2560]}

model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
num_generations: 16
max_completion_length: 4096
loss_type: dapo
epsilon: 0.2
epsilon_high: 0.28
beta: 0
