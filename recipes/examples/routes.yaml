# A tiny agent walks a graph, one tool call a move. The task and the model are made on the spot, and need no GPU.
# docs/results.md compares the turn-credit plugins on it. To try one: trl-ext compare routes --against gigpo
model_name_or_path: task:routes
dataset_name: task:routes
environment_factory: trl_ext.tasks.routes:Routes # its reward is the share of waypoints reached, and 1 is correct
output_dir: runs/routes

use_cpu: true
dtype: float32
num_generations: 8
per_device_train_batch_size: 64 # 8 of the 256 prompts
max_completion_length: 49 # 16 moves of three tokens each, results included, and a last turn
max_steps: 40
learning_rate: 2e-3
lr_scheduler_type: linear
activation_checkpointing: false
logging_steps: 1
save_strategy: "no"
seed: 1

eval_every: 20
eval_samples: 4
eval_by: [level]
eval_batch_size: 512
