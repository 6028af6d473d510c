# DCPO (arXiv 2601.12730). The authors' code: the model, the target of the headline result, the clips and the loss.
# AIME 2024 is one of their tests.
# Ours: the training data, the batch, the length, the learning rate and the epochs.
extends: paper-base-dapo
output_dir: runs/dcpo-paper
plugins:
  - dcpo: {target_entropy: 0.25}

model_name_or_path: Qwen/Qwen2.5-Math-7B
loss_type: bnpo
epsilon: 0.2
delta: 3 # the dual clip
max_completion_length: 2560
generation_batch_size: 4096 # 512 prompts, in updates of 128
gradient_accumulation_steps: 32
num_train_epochs: 10
