# PolicyRollout (arXiv 2510.09474). From the paper: the clip and the KL weight. Its privileged text is a long rule
# document: give yours as `document`. Here it is the worked solution.
extends: base
output_dir: runs/policy-rollout
plugins: [policy-rollout]
solution_column: answer

loss_type: grpo
epsilon: 0.2
epsilon_high: 0.3
beta: 0.01
