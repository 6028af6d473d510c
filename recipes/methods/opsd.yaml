# OPSD (arXiv 2601.18734). From the authors' scripts: everything below but the data, output_dir and the micro-batch.
# The learning rate and the gradient's norm are those of their revision, and second-hand. The loss is their first
# release's.
extends: base
output_dir: runs/opsd
plugins: [opsd]
solution_column: answer # GSM8K's answers are worked solutions
reward_funcs: []

model_name_or_path: Qwen/Qwen3-1.7B
use_peft: true
lora_r: 64
lora_alpha: 128
learning_rate: 5e-6
max_grad_norm: 0.1
loss_type: bnpo # a token mean in each micro-batch
beta: 0
temperature: 1.1
top_p: 0.95
top_k: 20
max_completion_length: 1024
num_generations: 1
generation_batch_size: 32
gradient_accumulation_steps: 8 # on one GPU; divide it by the number of GPUs
