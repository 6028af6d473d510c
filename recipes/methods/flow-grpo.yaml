# Flow-GRPO (arXiv 2510.05592), on the tiny task `routes`. For an agent system, put your own model, data and
# rollout_func in its place. From the authors' configuration: the keys below. They also have beta 0.001.
extends: routes
output_dir: runs/flow-grpo
plugins: [flow-grpo]

loss_type: bnpo
epsilon: 0.2
epsilon_high: 0.3
delta: 3 # the dual clip
