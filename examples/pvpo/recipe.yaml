extends: proving-ground
output_dir: runs/pvpo
loss_type: grpo  # a mean over each sequence, then over sequences
beta: 0.001      # the paper has a KL penalty; this weight is our choice
plugins:
  - pvpo: {samples: 5, teacher_column: solution}
