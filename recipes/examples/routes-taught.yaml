# `routes-text` with a teacher: the same model, trained on for longer, on walks that never slip.
extends: routes-text
output_dir: runs/routes-taught
plugins:
  - on-policy-distillation: {teacher: task:routes-teacher}
