# GRESO (arXiv 2506.02177). From the authors' scripts: 256 prompts in updates of 64, groups of 8, and no KL. The
# plugin's defaults then draw their 384 prompts first, and refills of 64 or more. The epochs are our own choice.
extends: base
output_dir: runs/greso
plugins: [greso]

beta: 0
generation_batch_size: 2048
gradient_accumulation_steps: 128 # on one GPU; divide it by the number of GPUs
num_train_epochs: 10 # nothing is skipped in the first pass over the data
