# SPEAR (arXiv 2509.22601). From the Qwen3-32B script: everything below but output_dir and the micro-batch.
extends: base
output_dir: runs/spear
plugins:
  - spear: # the first three options act once you name your own `tools`
      tool_bonus: cosine
      full_bonus_if_correct: true
      require_tool_call: true
      separate_steps: true
      keep_share: 0.75
      mask_repeats: 10
      mask_unanswered: true # for answers in \boxed{}; remove it for a task that marks none
      mask_unreadable: true
  - clip-cov

model_name_or_path: Qwen/Qwen3-32B
loss_type: dr_grpo
scale_rewards: none
beta: 0
epsilon: 0.2
epsilon_high: 0.28
mask_truncated_completions: true
num_generations: 16
generation_batch_size: 2048 # 128 prompts
gradient_accumulation_steps: 512 # on one GPU; divide it by the number of GPUs
