# Retrospective sampling (QwenLong-L1, arXiv 2505.17667). From the paper: two phases, groups of 8, and no KL.
# Its prompts are long documents; for such data, set `length_limits: [20000, 60000]`.
extends: base
output_dir: runs/retrospective-sampling
plugins: [retrospective-sampling]

loss_type: grpo
beta: 0
