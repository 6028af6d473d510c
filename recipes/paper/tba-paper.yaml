# TBA (arXiv 2503.18929). The authors' GSM8K configuration: the model, the data, the plugin's defaults, 20 rows kept of
# 24, 7 prompts an update, new weights every two updates, the length, the learning rate and the steps.
# Ours: 8 GPUs without asynchrony, and the bare question as the prompt. If the model wants the template of its SFT,
# write that into the data.
extends: paper-base-gsm8k
output_dir: runs/tba-paper
plugins:
  - tba: {group_size: 20, beta_per_step: true, without_repeats: true}

model_name_or_path: realtreetune/rho-1b-sft-GSM8K
system_prompt: null
learning_rate: 1e-5
max_completion_length: 512
num_generations: 24
generation_batch_size: 336 # 14 prompts, in updates of 7
per_device_train_batch_size: 3
gradient_accumulation_steps: 7
max_steps: 1000
