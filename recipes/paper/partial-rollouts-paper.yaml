# APRIL (arXiv 2509.18521). The authors' script: the model, the data, 32 prompts a batch with 64 in flight, the length,
# the temperature, the clip, the optimiser, the epoch and eight GPUs. Ours: the reward and the held-out sampling.
# They generate on a server. The plugin needs trl-ext's own sampler, so vLLM is off.
extends: paper-base-dapo
output_dir: runs/partial-rollouts-paper
plugins: [partial-rollouts]

model_name_or_path: Qwen/Qwen3-4B
use_vllm: false
temperature: 0.8
epsilon_high: 0.28
weight_decay: 0.1
adam_beta2: 0.98
max_completion_length: 16384
generation_batch_size: 256 # 32 prompts, in one update
per_device_train_batch_size: 1
gradient_accumulation_steps: 32
num_train_epochs: 1
