# SPEAR (arXiv 2509.22601). The authors' Qwen3-32B script: the training and held-out data, the plugins' options, the
# batch, the length, the learning rate, the clip and the loss.
# Ours: the steps, and 32 GPUs for their 128. The model stands in for theirs, which was first tuned to call tools.
# Their code interpreter needs a sandbox, so there is no tool, and the first three options act only once you name
# `tools`.
extends: paper-base-dapo
output_dir: runs/spear-paper
plugins:
  - spear:
      tool_bonus: cosine
      full_bonus_if_correct: true
      require_tool_call: true
      separate_steps: true
      keep_share: 0.75
      mask_repeats: 10
      mask_unanswered: true
      mask_unreadable: true
  - clip-cov

model_name_or_path: Qwen/Qwen3-32B
loss_type: dr_grpo
scale_rewards: none
epsilon: 0.2
epsilon_high: 0.28
mask_truncated_completions: true
max_completion_length: 16384
num_generations: 16
generation_batch_size: 2048 # 128 prompts, in updates of 64
per_device_train_batch_size: 1
gradient_accumulation_steps: 32
max_steps: 800 # 400 batches, of which the warm-up of replay takes 300
num_machines: 4
num_processes: 32
vllm_tensor_parallel_size: 4
