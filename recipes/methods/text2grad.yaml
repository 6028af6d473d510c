# Text2Grad (arXiv 2505.22338) without its value head. From the authors' runs: no reward, one rollout a prompt, whitened
# spans, the KL weight for question answering, and four updates a batch. γλ is the default of their trainer, unverified.
# They tune an annotator; give `critic` a capable one (docs/critics.md).
extends: base
output_dir: runs/text2grad
plugins:
  - text2grad: {outcome_weight: 0, whiten: true, decay: 0.95, kl_weight: 0.05, critic: policy}

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
reward_funcs: []
num_generations: 1
num_iterations: 4
beta: 0 # the KL is in each token's reward
