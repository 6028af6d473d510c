# MT-GRPO (arXiv 2505.11821), on the tiny task `routes`. Put your own model, data and tools in its place, and name the
# rewards for the tool call in turn_reward_funcs. From the authors' script: the three keys below.
# The method is for one call and an answer, so it learns little from this task's long walks (docs/results.md).
extends: routes
output_dir: runs/mt-grpo
plugins: [mt-grpo]

loss_type: bnpo
num_iterations: 2
max_grad_norm: 0.1
