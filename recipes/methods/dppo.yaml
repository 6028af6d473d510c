# DPPO (arXiv 2602.04879). The authors give no script, so the plugin's defaults and everything below but output_dir and
# the micro-batch are from verl's example. With `use_vllm: true`, the trust region is centred on vLLM's own log-probs.
extends: base
output_dir: runs/dppo
plugins: [dppo]

loss_type: dr_grpo
scale_rewards: none
beta: 0
num_generations: 16
max_completion_length: 8192
generation_batch_size: 4096 # 256 prompts, in updates of 32
gradient_accumulation_steps: 128 # on one GPU; divide it by the number of GPUs
