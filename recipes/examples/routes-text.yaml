# A tiny model writes a walk through a graph. A prompt has many right answers, so entropy matters. Both are made on the spot.
# docs/results.md compares plugins on it. To try yours: trl-ext compare routes-text --against my.py:MyPlugin
model_name_or_path: task:routes-text
dataset_name: task:routes-text
reward_funcs: [trl_ext.tasks.routes_text:arrives]
output_dir: runs/routes-text

use_cpu: true
dtype: float32
num_generations: 8
per_device_train_batch_size: 128 # 16 of the 256 prompts
max_completion_length: 40
max_steps: 80
learning_rate: 5e-4 # the best for plain GRPO is 1e-3, and 2e-3 is too high
lr_scheduler_type: constant
activation_checkpointing: false
logging_steps: 1
save_strategy: "no"
seed: 1

eval_every: 0.25
eval_samples: 8
eval_by: [level]
eval_batch_size: 1024
