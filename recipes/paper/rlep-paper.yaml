# RLEP (arXiv 2507.07451). The paper and the authors' script: the model, the training and held-out data, the batch, the
# length, the optimiser and its warm-up, the clips, the loss, and 400 batches for the first run.
# Ours: the same steps for the second, and 8 GPUs for their 64. Their penalty on long completions is left out. It
# replays a first run's solutions, so before it:
#   trl-ext train rlep-paper --plugins "[]" --dataset_name open-r1/DAPO-Math-17k-Processed --output_dir runs/first
#   trl-ext collect runs/first -o solved.jsonl --samples 64 --min_correct 2 --temperature 0.7 --top_p 0.95
extends: paper-base-dapo
output_dir: runs/rlep-paper
plugins: [rlep]

model_name_or_path: Qwen/Qwen2.5-Math-7B
dataset_name: ./solved.jsonl
loss_type: dapo
epsilon: 0.2
epsilon_high: 0.28
delta: 10 # the dual clip
weight_decay: 0.1
warmup_steps: 80 # 10 batches
max_completion_length: 3072
num_generations: 16
generation_batch_size: 8192 # 512 prompts, in updates of 64
gradient_accumulation_steps: 32
max_steps: 3200
