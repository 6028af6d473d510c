# Retrospective sampling (QwenLong-L1, arXiv 2505.17667). From the paper: two phases, groups of 8, and no KL.
# Its prompts are long documents; for such data, set `length_limits: [20000, 60000]`.
extends: base
output_dir: runs/retrospective-sampling
plugins:
  - retrospective-sampling: {accuracy_floor: 0.05} # our own value; without it, only unsolved prompts are carried

loss_type: grpo
beta: 0
