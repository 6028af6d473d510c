# TBA (arXiv 2503.18929). From the authors' GSM8K config: the defaults, 20 rows kept of 24, and two updates a batch.
extends: base
output_dir: runs/tba
plugins:
  - tba: {group_size: 20, beta_per_step: true, without_repeats: true}

num_generations: 24
generation_batch_size: 384
gradient_accumulation_steps: 48 # on one GPU; divide it by the number of GPUs
beta: 0 # the plugin has a β of its own
