dataset_name: data.jsonl
dtype: float32
environment_factory: trl_ext.testing:Tally
eval_accuracy: true
eval_dataset_name: data.jsonl
eval_samples: 2
learning_rate: 0.01
logging_steps: 6
lr_scheduler_type: constant
max_completion_length: 40
max_steps: 6
model_name_or_path: caller
num_generations: 4
num_iterations: 2
optim: sgd
output_dir: episodes
per_device_train_batch_size: 8
plugins:
- arpo
- gigpo
reward_funcs:
- reward.py:odd
save_steps: 5
use_cpu: true
