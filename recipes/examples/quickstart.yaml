# Teaches a 135M model to write `cat sun map` backwards, in about two minutes on two CPU cores.
# The model never gets one right by chance, so every group is all wrong, and plain GRPO has no gradient: try --plugins "[]".
# edge-correction sees the dataset's reference solutions, and puts them in the place of half of the wrong responses.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: task:reversed-words
reward_funcs: [exact_answer]
plugins:
  - edge-correction: {reflect: 0, inject: 0, replace: 0.5}
  - edge-advantage
eval_accuracy: true
eval_temperature: 0
output_dir: runs/quickstart

use_peft: true
lora_r: 8
lora_dropout: 0
lora_target_modules: all-linear
dtype: float32

num_generations: 4
per_device_train_batch_size: 24
max_completion_length: 8
learning_rate: 1e-3
max_steps: 40
activation_checkpointing: false
logging_steps: 5
save_strategy: "no"
