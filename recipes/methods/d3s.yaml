# D³S (arXiv 2509.22115). Second-hand: the model is the paper's, and the group size is unverified.
extends: base
output_dir: runs/d3s
plugins: [d3s]

model_name_or_path: Qwen/Qwen2.5-Math-7B
loss_type: dapo # a mean over the tokens that are kept
num_generations: 32
