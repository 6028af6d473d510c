# ThinkTuning (arXiv 2508.07616). The authors' example script: the model and its frozen copy as the teacher, GSM8K, the
# schedule, the batch, the length, the learning rate and the epoch. It guides for only 8 batches.
# Ours: 8 GPUs for their 2. The teacher decodes on the first GPU; to serve it, see docs/critics.md.
extends: paper-base-gsm8k
output_dir: runs/thinktuning-paper
plugins:
  - thinktuning: {decay_steps: 64} # 16 batches

model_name_or_path: meta-llama/Llama-3.2-3B-Instruct
num_generations: 5
generation_batch_size: 640 # 128 prompts, in updates of 32
gradient_accumulation_steps: 5
num_train_epochs: 1
