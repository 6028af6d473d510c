# LUFFY (arXiv 2504.14945). From the authors' script: everything below but the data, output_dir and the micro-batch.
extends: base
output_dir: runs/luffy
plugins: [luffy]
solution_column: answer # GSM8K's answers are worked solutions

model_name_or_path: Qwen/Qwen2.5-Math-7B
loss_type: dr_grpo # the authors do not divide by the rows, so here the same entropy bonus weighs more
scale_rewards: none
beta: 0
epsilon: 1 # these two switch clipping off
epsilon_high: 1e9
entropy_coef: 0.001
temperature: 1
max_completion_length: 8192
generation_batch_size: 1024 # 128 prompts, in two updates
per_device_train_batch_size: 1
gradient_accumulation_steps: 512 # on one GPU; divide it by the number of GPUs
