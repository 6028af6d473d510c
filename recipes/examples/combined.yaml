# Six plugins of five families together. No paper reports this combination.
extends: base
output_dir: runs/combined
plugins:
  - vade
  - critique
  - replay: {replay_strategy: max_variance_k, min_cache_to_replay: 8}
  - dynamic-sampling
  - edge-advantage
  - clip-cov

num_train_epochs: 3
