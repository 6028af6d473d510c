# OPSD (arXiv 2601.18734). The authors' scripts: the model, the data, the adapter, no reward, the batch, the length,
# the sampling and 8 GPUs. Second-hand, from their revision: the plugin's options, the learning rate, the gradient's
# norm and the steps.
# Ours: no thinking, and the held-out set.
extends: paper-base
output_dir: runs/opsd-paper
plugins:
  - opsd: {mix: 0, cap: 0.05}

model_name_or_path: Qwen/Qwen3-1.7B
chat_template_kwargs: {enable_thinking: false}
dataset_name: siyanzhao/Openthoughts_math_30k_opsd
answer_column: Answer
reward_weights: [0] # the reward only measures
use_peft: true
lora_r: 64
lora_alpha: 128
lora_target_modules: all-linear
accelerate_config: ddp
learning_rate: 5e-6
max_grad_norm: 0.1
loss_type: bnpo # a token mean in each micro-batch
temperature: 1.1
top_p: 0.95
top_k: 20
max_completion_length: 1024
num_generations: 1
generation_batch_size: 32 # 32 prompts, in one update
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 100
eval_batch_size: 256
