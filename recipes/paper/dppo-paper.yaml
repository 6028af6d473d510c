# DPPO (arXiv 2602.04879). The authors give no script. verl's example: the model, the training and held-out data, the
# plugin's defaults, the batch, the length, the learning rate and the loss.
# Ours: the steps, the GPUs, and no router loss.
extends: paper-base-dapo
output_dir: runs/dppo-paper
plugins: [dppo]

model_name_or_path: Qwen/Qwen3-30B-A3B-Base
router_aux_loss_coef: 0
loss_type: dr_grpo
scale_rewards: none
max_completion_length: 8192
num_generations: 16
generation_batch_size: 4096 # 256 prompts, in updates of 32
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
max_steps: 1600
num_machines: 4
num_processes: 32
vllm_tensor_parallel_size: 4
