# SGPO (arXiv 2505.11595). Its settings are not published, so these are the plugin's defaults. The judge is a larger model
# on the first GPU; to serve it, see docs/critics.md.
extends: base
output_dir: runs/sgpo
plugins:
  - sgpo:
      judge: {type: model, model: Qwen/Qwen2.5-7B-Instruct}
