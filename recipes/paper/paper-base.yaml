# What the NAME-paper recipes share: one machine with eight GPUs of 80 GB, and MATH with MATH-500 held out. All of it
# is our own choice, unless a recipe's comment says that it is the paper's. See docs/recipes.md.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/paper-base

dataset_name: DigitalLearningGmbH/MATH-lighteval
prompt_column: problem
answer_column: solution # which boxes its answer
system_prompt: Solve the problem step by step. Put the final answer in \boxed{}.
reward_funcs: [math_answer]

eval_dataset_name: HuggingFaceH4/MATH-500
eval_columns: {prompt: problem}
eval_every: 0.1
eval_samples: 4

accelerate_config: fsdp
num_processes: 8
gpu_memory: 80
bf16: true
dtype: bfloat16 # FSDP steps the weights in float32. Without it or LoRA, set float32, or small updates round away
accelerator_config: {gradient_accumulation_kwargs: {sync_each_batch: true}} # or FSDP keeps whole gradients on each GPU
ddp_timeout: 7200 # the other GPUs wait for the longest completion, or for a critic

use_vllm: true
vllm_mode: colocate
vllm_enable_sleep_mode: true
vllm_gpu_memory_utilization: 0.6
vllm_importance_sampling_correction: false # it would change each method's loss

learning_rate: 1e-6
lr_scheduler_type: constant_with_warmup
beta: 0
max_completion_length: 2048
num_generations: 8
generation_batch_size: 1024 # 128 prompts, in one update
per_device_train_batch_size: 4
gradient_accumulation_steps: 32
num_train_epochs: 3

logging_steps: 1
save_steps: 0.1
save_total_limit: 2
