# DCPO (arXiv 2601.12730). From the authors' code: everything below but output_dir. Their script's target is 0.5.
extends: base
output_dir: runs/dcpo
plugins:
  - dcpo: {target_entropy: 0.25} # that of the headline result

model_name_or_path: Qwen/Qwen2.5-Math-7B
loss_type: bnpo
scale_rewards: group
beta: 0
epsilon: 0.2
delta: 3 # the dual clip
temperature: 1
