# KL-Cov (arXiv 2505.22617). The authors' 7B script is Clip-Cov's with another loss; at 32B their ratio is 2e-4.
extends: clip-cov
output_dir: runs/kl-cov
plugins:
  - dynamic-sampling
  - kl-cov: {ratio: 2e-3, coefficient: 1, scope: micro_batch}
