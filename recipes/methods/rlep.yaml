# RLEP (arXiv 2507.07451). From the authors' script: everything below but the data, output_dir and the micro-batch.
# Their length penalty is left out. They replay an earlier run's solutions, which you get, for dataset_name, with:
#   trl-ext collect runs/grpo -o solved.jsonl --samples 64 --min_correct 2 --temperature 0.7 --top_p 0.95
extends: base
output_dir: runs/rlep
plugins: [rlep]
solution_column: answer # GSM8K's own solutions stand in; remove this line for a collected file

model_name_or_path: Qwen/Qwen2.5-Math-7B
loss_type: dapo
beta: 0
epsilon: 0.2
epsilon_high: 0.28
delta: 10 # the dual clip
num_generations: 16
max_completion_length: 3072
generation_batch_size: 8192 # 512 prompts, in updates of 64
gradient_accumulation_steps: 256 # on one GPU; divide it by the number of GPUs
