# MT-GRPO (arXiv 2505.11821). The authors' script: the batch, the length, the learning rate, the gradient's norm, the
# loss, two updates on each batch and the steps.
# Ours: the instruction-tuned form of their model. The task `routes` stands in for TriviaQA with a search of Wikipedia.
# The method is for one call and an answer, so expect little from it on long walks.
extends: paper-base-routes
output_dir: runs/mt-grpo-paper
plugins: [mt-grpo]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
loss_type: bnpo
num_iterations: 2
max_grad_norm: 0.1
num_generations: 21
generation_batch_size: 336 # 16 prompts, in one update
per_device_train_batch_size: 6
gradient_accumulation_steps: 7
max_steps: 300
