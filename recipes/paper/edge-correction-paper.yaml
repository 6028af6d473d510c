# The whole of EDGE-GRPO (arXiv 2507.21848), as in the authors' script: guided error correction, and then the
# advantage. The settings and the data are those of edge-advantage-paper, so first:
#   git clone https://github.com/ZhangXJ199/EDGE-GRPO
extends: edge-advantage-paper
output_dir: runs/edge-correction-paper
plugins: [edge-correction, edge-advantage]
