# RISE (arXiv 2505.13445). The authors' 3B script: the model, the share verified, the batch, the length, the learning
# rate, beta and the epochs.
# Ours: GRPO for their PPO, the held-out set, and all of MATH for their selection of its hard problems.
extends: paper-base
output_dir: runs/rise-paper
plugins: [rise]

model_name_or_path: Qwen/Qwen2.5-3B
beta: 0.01
learning_rate: 5e-7
max_completion_length: 3000
generation_batch_size: 8192 # 1,024 prompts, in updates of 128
gradient_accumulation_steps: 32
num_train_epochs: 12
