# Humanline GRPO (arXiv 2509.24207). Second-hand: the model, the plugin's options, sampling once in 64 steps, and
# MATH-500 as the test. The loss, the clip and beta are from the authors' configuration.
# Ours: the training data, the sizes of the batch, the learning rate and the epochs.
extends: paper-base
output_dir: runs/humanline-paper
plugins:
  - humanline: {sync_every: 12}

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
loss_type: bnpo
epsilon: 0.01
beta: 0.01
use_bias_correction_kl: false
generation_batch_size: 16384 # 2,048 prompts, in updates of 32
gradient_accumulation_steps: 8
num_train_epochs: 4
