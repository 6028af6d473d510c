# RLOO (arXiv 2402.14740). The paper's: the baseline, and a loss over whole sequences.
# Ours: all else. MATH and its verifier stand in for the paper's preference data and reward models.
extends: paper-base
output_dir: runs/rloo-paper
plugins: [rloo]

loss_type: luspo # a sum over tokens, and a mean over rows
