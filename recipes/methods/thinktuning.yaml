# ThinkTuning (arXiv 2508.07616). From the authors' example script: the model, the group, the schedule (the plugin's
# defaults, which guide for 8 steps) and no KL. The teacher is a second copy of the model; to serve it, see docs/critics.md.
extends: base
output_dir: runs/thinktuning
plugins: [thinktuning]

model_name_or_path: meta-llama/Llama-3.2-3B-Instruct
num_generations: 5
generation_batch_size: 320
gradient_accumulation_steps: 80 # on one GPU; divide it by the number of GPUs
beta: 0
