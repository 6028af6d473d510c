# A*-PO (arXiv 2505.20686). The authors' MATH script: the model, the data, one rollout a prompt, the batch, the length,
# the learning rate, the entropy bonus and the epochs.
# Ours: the held-out set, and 8 GPUs for their 4. V* is sampled before the first step, where they read it from a file.
extends: paper-base
output_dir: runs/a-star-po-paper
plugins: [a-star-po]

model_name_or_path: Qwen/Qwen2.5-1.5B
entropy_coef: 0.001
max_completion_length: 1024
num_generations: 1
generation_batch_size: 256 # 256 prompts, in updates of 128
gradient_accumulation_steps: 4
num_train_epochs: 25
