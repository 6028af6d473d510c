# max@k (arXiv 2510.23393). From the paper: the model, the clip, the KL weight and three updates for each batch.
# k and max_drift are our own. It is meant for graded rewards, such as the share of tests passed: name yours.
extends: base
output_dir: runs/max-at-k
plugins:
  - max-at-k: {k: 4, max_drift: 0.2}

model_name_or_path: Qwen/Qwen2.5-Coder-7B-Instruct
num_iterations: 3
epsilon: 0.2
beta: 0.01
max_completion_length: 256
