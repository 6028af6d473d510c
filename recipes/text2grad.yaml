# Text2Grad (arXiv 2505.22338) without its value head. From the authors' runs: spans alone, whitened, the KL weight for
# question answering, and four updates a batch. They tune an annotator; give `critic` a capable one (docs/critics.md).
extends: base
output_dir: runs/text2grad
plugins:
  - text2grad: {outcome_weight: 0, whiten: true, critic: policy}

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
num_generations: 2 # the fewest that TRL allows; the paper has 1
num_iterations: 4
beta: 0.05
