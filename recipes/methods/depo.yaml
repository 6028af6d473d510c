# DEPO's online filter (arXiv 2509.01321). Our sources give none of the paper's settings. It trains on a fifth of its
# data, chosen beforehand; that selection is not built.
extends: base
output_dir: runs/depo
plugins: [depo]

num_train_epochs: 15 # the batch shrinks by a twentieth in each epoch after the second
