# EDGE-GRPO's advantage (arXiv 2507.21848). The authors' script: the model, their 1,000 hard problems, the rewards, one
# prompt a step on 8 GPUs, the length, the temperature, the learning rate, the loss and the epoch.
# Ours: the held-out set. The data is in their repository, so first:
#   git clone https://github.com/ZhangXJ199/EDGE-GRPO
extends: paper-base
output_dir: runs/edge-advantage-paper
plugins: [edge-advantage]

model_name_or_path: Qwen/Qwen2.5-Math-7B
dataset_name: ./EDGE-GRPO/train_data/deepscaler_hard-1k.json
answer_column: answer
reward_funcs: [math_answer, answer_format]
loss_type: grpo
lr_scheduler_type: linear
temperature: 0.6
max_completion_length: 1024
generation_batch_size: 8 # 1 prompt, in one update
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
num_train_epochs: 1
eval_batch_size: 256
