# Distils a 135M model from a 360M one, with no reward, in a few minutes on two CPU cores. Both continue `12, 15, 18,`.
# `python -m benchmarks.results.distillation` runs it, and measures the KL to the teacher on held-out prompts.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: task:progressions
reward_funcs: []
output_dir: runs/distil-smollm2

plugins:
  - on-policy-distillation: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct}

use_peft: true
lora_r: 8
lora_dropout: 0
dtype: float32

num_generations: 4
per_device_train_batch_size: 32
max_completion_length: 12
learning_rate: 3e-4
max_steps: 30
activation_checkpointing: false
logging_steps: 5
save_strategy: "no"
