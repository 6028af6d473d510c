# RLTF's self distillation (arXiv 2602.02482). The authors' maths runs: the model, the adapter's rank, the ramp, the
# batch, the learning rate and the loss.
# Ours: the data, the length and the epochs. The policy stands in for their critic, Qwen3-235B-A22B-Instruct-2507,
# which you can give as an endpoint (docs/critics.md).
extends: paper-base
output_dir: runs/rltf-paper
plugins:
  - rltf: {ramp: true, critic: policy}

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
use_peft: true
lora_r: 32
lora_target_modules: all-linear
accelerate_config: ddp
learning_rate: 2e-5
loss_type: dr_grpo # a sum over tokens, divided by a constant
scale_rewards: none
generation_batch_size: 256 # 32 prompts, in one update
gradient_accumulation_steps: 8
num_train_epochs: 1
