# NFT (arXiv 2505.18116). From the authors' script: the model, the refills, and 512 prompts of 16 rollouts in 16 updates.
extends: base
output_dir: runs/nft
plugins: [dynamic-sampling, nft]

model_name_or_path: Qwen/Qwen2.5-Math-7B
loss_type: dr_grpo # a sum over tokens, divided by a constant
beta: 0
num_generations: 16
generation_batch_size: 8192
gradient_accumulation_steps: 128 # on one GPU; divide it by the number of GPUs
