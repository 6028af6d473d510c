# ReMix (arXiv 2507.06892). Second-hand: the defaults, and two updates for each batch. The KL weight is our own.
extends: base
output_dir: runs/remix
plugins: [remix]

num_iterations: 2
beta: 0.001
