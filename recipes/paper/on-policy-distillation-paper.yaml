# On-policy distillation (Thinking Machines Lab). The authors' code: the teacher, the data, no reward, the batch, the
# length, the adapter's rank, the learning rate and the steps.
# Ours: no thinking, and the held-out set. This student stands in for theirs, an 8B base model after their own SFT.
extends: paper-base
output_dir: runs/on-policy-distillation-paper
plugins:
  - on-policy-distillation: {teacher: Qwen/Qwen3-8B}

model_name_or_path: Qwen/Qwen3-1.7B
chat_template_kwargs: {enable_thinking: false}
dataset_name: zwhe99/DeepMath-103K
prompt_column: question
answer_column: final_answer
reward_weights: [0] # the reward only measures
use_peft: true
lora_r: 128
lora_target_modules: all-linear
accelerate_config: ddp
learning_rate: 1e-4
max_completion_length: 4096
num_generations: 4
generation_batch_size: 2048 # 512 prompts, in one update
gradient_accumulation_steps: 64
max_steps: 200
