# Compute as Teacher (arXiv 2509.14234). From second-hand notes: the model, groups of 8, no answers, and the initial policy
# as the anchor. The weight of the KL is not published. To serve the anchor, see docs/critics.md.
extends: base
output_dir: runs/compute-as-teacher
plugins: [compute-as-teacher]

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
reward_funcs: []
beta: 0.001
