# EDGE-GRPO's guided error correction alone (arXiv 2507.21848), with the settings of the authors' script.
extends: edge-advantage
output_dir: runs/edge-correction
plugins: [edge-correction]

solution_column: answer # GSM8K's answers are worked solutions
