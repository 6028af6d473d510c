# ReMix (arXiv 2507.06892). Second-hand: the defaults, and two updates for each batch. Both weights are our own.
extends: base
output_dir: runs/remix
plugins:
  - remix: {new_reference: true, lagged_anchor: true}

num_iterations: 2
beta: 0.001
entropy_coef: 0.001
