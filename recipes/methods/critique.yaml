# Critique-GRPO (arXiv 2506.03106). From the authors' script: everything below but output_dir and the micro-batch.
extends: base
output_dir: runs/critique
plugins: [critique]

model_name_or_path: Qwen/Qwen2.5-7B
loss_type: dr_grpo # a sum over tokens, divided by a constant
scale_rewards: none # as the script asks; its code divides by the standard deviation all the same
beta: 0
epsilon: 1 # these two switch clipping off
epsilon_high: 1e9
entropy_coef: 0.001
temperature: 1
max_completion_length: 6144
generation_batch_size: 1024 # 128 prompts, in two updates
per_device_train_batch_size: 1
gradient_accumulation_steps: 512 # on one GPU; divide it by the number of GPUs
