# Flow-GRPO (arXiv 2510.05592). The authors' configuration: the model, groups of 8 on 32 prompts, 64 rows an update,
# the learning rate, the temperature, the clips, beta and the loss.
# Ours: the steps. The task `routes` stands in for their system of planner, executor and verifier, which you would give
# as a rollout_func. A row is a turn there, and an episode here.
extends: paper-base-routes
output_dir: runs/flow-grpo-paper
plugins: [flow-grpo]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
loss_type: bnpo
epsilon: 0.2
epsilon_high: 0.3
delta: 3 # the dual clip
beta: 0.001
temperature: 0.7
generation_batch_size: 256 # 32 prompts, in updates of 8
gradient_accumulation_steps: 2
max_steps: 400
vllm_gpu_memory_utilization: 0.35 # the reference model is gathered whole beside it
