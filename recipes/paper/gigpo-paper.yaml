# GiGPO (arXiv 2505.10978). The authors' scripts: the model, the plugin's defaults, the batch, the learning rate, the
# clips, beta, the entropy bonus and the loss.
# Ours: the steps. The task `routes` stands in for ALFWorld and WebShop.
extends: paper-base-routes
output_dir: runs/gigpo-paper
plugins: [gigpo]

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
loss_type: bnpo
scale_rewards: none
delta: 3 # the dual clip
beta: 0.01
entropy_coef: 0.001
generation_batch_size: 128 # 16 prompts, in one update
gradient_accumulation_steps: 4
max_steps: 150
