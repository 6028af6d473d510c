# GOLF (arXiv 2603.04597). The authors' maths script: the model without thinking, the plugin's defaults, the batch, the
# length, the optimiser, the clips, the loss and 200 batches.
# Ours: the held-out set, 8 GPUs for their 32, and all of OpenR1-Math for their own selection from it.
extends: paper-base
output_dir: runs/golf-paper
plugins: [golf]

model_name_or_path: Qwen/Qwen3-8B
chat_template_kwargs: {enable_thinking: false}
dataset_name: open-r1/OpenR1-Math-220k
answer_column: answer
loss_type: dr_grpo
scale_rewards: none
epsilon: 0.2
delta: 10 # the dual clip
weight_decay: 0.1
max_completion_length: 6144
generation_batch_size: 1024 # 128 prompts, in updates of 64
per_device_train_batch_size: 2
gradient_accumulation_steps: 32
max_steps: 400
