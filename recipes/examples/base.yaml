# What the methods' recipes share: a maths model and data set, on GPUs. Each recipe's comments say which of its
# settings come from its paper. The papers train on other data; point dataset_name and the columns at yours.
model_name_or_path: Qwen/Qwen2.5-Math-1.5B
dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
system_prompt: Solve the problem step by step. Put the final answer in \boxed{}.
reward_funcs: [math_answer]
output_dir: runs/grpo

bf16: true
learning_rate: 1e-6
num_generations: 8
max_completion_length: 1024
per_device_train_batch_size: 4
generation_batch_size: 256
gradient_accumulation_steps: 64 # on one GPU; divide it by the number of GPUs
num_train_epochs: 1
