# SmolLM2-135M learns to use a calculator. Run `python examples/calculator/prepare.py` first; see docs/agents.md.
model_name_or_path: runs/calculator-start/model
dataset_name: runs/calculator-start/data
output_dir: runs/calculator

tools: [calculator.py:multiply]
tool_timeout: 5
max_tool_calling_iterations: 2
reward_funcs: [exact_answer]
plugins: [gigpo, edge-advantage]

use_peft: true
lora_r: 8
lora_dropout: 0
dtype: float32

num_generations: 8
per_device_train_batch_size: 16
max_completion_length: 96 # of a whole episode, results included
learning_rate: 3e-4
max_steps: 10
activation_checkpointing: false
logging_steps: 1
save_strategy: "no"

eval_accuracy: true
eval_samples: 2
