# The whole of EDGE-GRPO (arXiv 2507.21848): wrong responses are corrected, and advantages then scaled by confidence.
extends: edge-correction
output_dir: runs/edge-grpo
plugins: [edge-correction, edge-advantage]
