# REFUEL (arXiv 2410.04612), on the tiny task `routes`. Put your own model, data and environment in its place.
# From the authors' online setting: eta, which is the default, and the four passes over each batch.
extends: routes
output_dir: runs/refuel
plugins: [refuel]

num_iterations: 4
max_steps: 80
learning_rate: 3e-4
