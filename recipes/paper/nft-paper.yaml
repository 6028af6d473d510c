# NFT (arXiv 2505.18116). The authors' 7B script: the model, the training and held-out data, the refills, the batch,
# the length, the optimiser and its warm-up, and 8 GPUs.
# Ours: the steps.
extends: paper-base-dapo
output_dir: runs/nft-paper
plugins:
  - dynamic-sampling: {prompts_per_round: 1536}
  - nft

model_name_or_path: Qwen/Qwen2.5-Math-7B
loss_type: dr_grpo # a sum over tokens, divided by a constant
weight_decay: 0.1
warmup_steps: 160 # 10 batches
max_completion_length: 3584
num_generations: 16
generation_batch_size: 8192 # 512 prompts, in updates of 32
gradient_accumulation_steps: 16
max_steps: 4800
