# MaxRL (arXiv 2602.02710). From the authors' Qwen3 script: groups of 16, 256 prompts for one update, the learning
# rate, the gradient norm, a mean over tokens, and no KL. Advantages reach 15 here, so keep the gradient norm low.
extends: base
output_dir: runs/maxrl
plugins: [maxrl]

loss_type: dapo
beta: 0
learning_rate: 1e-6
max_grad_norm: 0.3
num_generations: 16
generation_batch_size: 4096
gradient_accumulation_steps: 1024 # on one GPU; divide it by the number of GPUs
