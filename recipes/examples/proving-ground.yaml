# A tiny model on running sums, both made on the spot. A run takes well under a minute on one core.
# docs/results.md compares every plugin on it. To try yours: trl-ext compare proving-ground --against my.py:MyPlugin
model_name_or_path: task:running-sums
dataset_name: task:running-sums
reward_funcs: [exact_answer]
output_dir: runs/proving-ground

use_cpu: true
dtype: float32
num_generations: 8
per_device_train_batch_size: 128 # 16 of the 256 prompts
max_completion_length: 8
max_steps: 64
learning_rate: 2e-3 # the best for plain GRPO, and near the edge: 4e-3 diverges
lr_scheduler_type: constant
activation_checkpointing: false
logging_steps: 1
save_strategy: "no"
seed: 1

eval_every: 4
eval_samples: 2
eval_by: [level]
eval_batch_size: 1024
