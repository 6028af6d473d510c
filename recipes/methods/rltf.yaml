# RLTF's self distillation on maths (arXiv 2602.02482). From the authors' runs: all below but output_dir and the critic.
# Theirs is Qwen3-235B-A22B-Instruct-2507. To use such a one, give `critic` an endpoint (docs/critics.md).
extends: base
output_dir: runs/rltf
plugins:
  - rltf: {ramp: true, critic: policy}

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
use_peft: true
lora_r: 32
learning_rate: 2e-5
loss_type: dr_grpo # a sum over tokens, divided by a constant
scale_rewards: none
beta: 0
