# Teaches a 135M model to continue `12, 15, 18,` with `21`, in about a minute on two CPU cores.
# It names no plugin, since none has beaten plain GRPO on so short a run (docs/results.md).
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: task:progressions
reward_funcs: [exact_answer]
eval_accuracy: true
eval_temperature: 0
output_dir: runs/quickstart

use_peft: true
lora_r: 8
lora_dropout: 0
dtype: float32

num_generations: 8
per_device_train_batch_size: 32
max_completion_length: 4
learning_rate: 3e-4
max_steps: 40
activation_checkpointing: false
logging_steps: 10
save_strategy: "no"
