# GiGPO (arXiv 2505.10978), on the tiny task `routes`. Put your own model, data and environment in its place.
# From the authors' scripts: gamma and omega, which are the defaults, and the two keys below. They also have beta 0.01.
extends: routes
output_dir: runs/gigpo
plugins: [gigpo]

scale_rewards: none
delta: 3 # the dual clip
