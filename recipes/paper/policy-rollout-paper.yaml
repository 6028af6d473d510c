# PolicyRollout (arXiv 2510.09474). The paper's: 256 prompts a batch, the learning rate, the clip and beta.
# Ours: all else. MATH's solutions and a text model stand in for their book of rules, and Qwen2.5-VL-7B after
# pretraining on it. Give your rules as `document`.
extends: paper-base
output_dir: runs/policy-rollout-paper
plugins: [policy-rollout]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
loss_type: grpo
epsilon: 0.2
epsilon_high: 0.3
beta: 0.01
generation_batch_size: 2048 # 256 prompts, in one update
gradient_accumulation_steps: 64
vllm_gpu_memory_utilization: 0.35 # the reference model is gathered whole beside it
