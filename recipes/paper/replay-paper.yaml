# RePO (arXiv 2506.09340). The authors' script: the model, 1,024 prompts of DeepMath, the plugin's defaults, the batch,
# the length, the sampling, the learning rate, the loss and the epochs. Replay starts in the third.
# Ours: which prompts, no thinking, the held-out set, and 8 GPUs that all train. For other data, set `datasets: []`.
extends: paper-base
output_dir: runs/replay-paper
plugins:
  - replay: {max_buffer_tokens: 30000000} # room for every prompt's rollouts

model_name_or_path: Qwen/Qwen3-1.7B
chat_template_kwargs: {enable_thinking: false}
dataset_name: null
datasets: [{path: zwhe99/DeepMath-103K, split: "train[:1024]"}]
prompt_column: question
answer_column: final_answer
loss_type: grpo
top_k: 50
max_completion_length: 1024
generation_batch_size: 32 # 4 prompts, in one update
gradient_accumulation_steps: 1
eval_batch_size: 256
