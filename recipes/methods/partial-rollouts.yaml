# APRIL (arXiv 2509.18521). From the authors' script: twice as many groups in flight as a batch needs. The rest is
# ours. It pays where completions are long and differ much in length.
extends: base
output_dir: runs/partial-rollouts
plugins: [partial-rollouts]

dtype: bfloat16
use_peft: true
learning_rate: 1e-5
max_completion_length: 3072
