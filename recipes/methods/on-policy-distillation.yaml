# On-policy distillation (Thinking Machines Lab). From the authors' code: no reward, 512 prompts of 4 rollouts in one
# update, the adapter's rank and the learning rate. They distil Qwen3.5-9B into its fine-tuned base model.
extends: base
output_dir: runs/on-policy-distillation
plugins:
  - on-policy-distillation: {teacher: Qwen/Qwen2.5-Math-7B-Instruct}
reward_funcs: [] # with one, its advantage is added to the teacher's term

model_name_or_path: Qwen/Qwen2.5-Math-1.5B-Instruct
use_peft: true
lora_r: 128
learning_rate: 1e-4
beta: 0
temperature: 1
num_generations: 4
generation_batch_size: 2048
gradient_accumulation_steps: 512 # on one GPU; divide it by the number of GPUs
