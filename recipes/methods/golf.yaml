# GOLF (arXiv 2603.04597), on maths. From the authors' scripts: the plugin's defaults, and all below but output_dir.
extends: base
output_dir: runs/golf
plugins: [golf]

loss_type: dr_grpo
scale_rewards: none
beta: 0
epsilon: 0.2
delta: 10 # the dual clip
