# PIPO (arXiv 2604.00860) on GRPO. From the authors' maths config: the plugin's defaults, and base's learning rate.
extends: base
output_dir: runs/pipo
plugins: [pipo]
