# KL-Cov (arXiv 2505.22617). The authors' 7B script is Clip-Cov's with this loss, so see clip-cov-paper for what is
# ours.
extends: clip-cov-paper
output_dir: runs/kl-cov-paper
plugins:
  - dynamic-sampling: {prompts_per_round: 768} # the authors filter out uniform groups
  - kl-cov: {ratio: 2e-3, coefficient: 1, scope: micro_batch}
