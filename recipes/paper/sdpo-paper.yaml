# SDPO (arXiv 2601.20802). The authors' science runs: the model, their split of SciKnowEval's chemistry, the plugin's
# defaults, the threshold, the batch, the learning rate and the loss.
# Ours: the system prompt, no thinking, the length and the steps. The data is in their repository, so first:
#   git clone https://github.com/lasgroup/SDPO
extends: paper-base
output_dir: runs/sdpo-paper
plugins: [sdpo]

model_name_or_path: Qwen/Qwen3-8B
chat_template_kwargs: {enable_thinking: false}
dataset_name: ./SDPO/datasets/sciknoweval/chemistry
prompt_column: prompt
answer_column: answer
system_prompt: Reason step by step. Then put the letter of the right option in \boxed{}.
eval_dataset_name: null
eval_columns: null
eval_samples: 16
correct_threshold: 0.5
loss_type: grpo # a token mean in each row, and then a mean over all rows
learning_rate: 1e-5
max_completion_length: 4096
generation_batch_size: 256 # 32 prompts, in one update
per_device_train_batch_size: 1
gradient_accumulation_steps: 32
max_steps: 400
vllm_gpu_memory_utilization: 0.5
