# HBPO (arXiv 2507.15844). The paper and the authors' script: the model, the data, the budgets, the batch, the length,
# the learning rate, the clip, the loss and the epoch.
# Ours: the held-out set, and 8 GPUs for their 4.
extends: paper-base
output_dir: runs/hbpo-paper
plugins:
  - hbpo: {budgets: [512, 1024, 2048, 2560], intra_weight: 1}

model_name_or_path: agentica-org/DeepScaleR-1.5B-Preview
dataset_name: agentica-org/DeepScaleR-Preview-Dataset
answer_column: answer
loss_type: dapo
epsilon: 0.2
epsilon_high: 0.28
max_completion_length: 4096
num_generations: 16
generation_batch_size: 1024 # 64 prompts, in updates of 16
gradient_accumulation_steps: 8
num_train_epochs: 1
