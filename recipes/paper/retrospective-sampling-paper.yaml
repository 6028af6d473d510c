# Retrospective sampling (QwenLong-L1, arXiv 2505.17667). The paper's: the model's size, the data, the two phases, the
# rule for carrying prompts, groups of 8 and no KL.
# Ours: all else. This model stands in for theirs, which had a supervised warm start, and math_answer for their mixture
# of rules and a judge: it misses free text that is worded otherwise. Of the training prompts, 8% are held out. For
# other data, set `datasets: []`.
extends: paper-base
output_dir: runs/retrospective-sampling-paper
plugins:
  - retrospective-sampling: {length_limits: [20000, 60000]}

model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-14B
dataset_name: null
datasets: [{path: Tongyi-Zhiwen/DocQA-RL-1.6K, split: train}]
test_split_size: 0.08
prompt_column: prompt
answer_column: reward_model.ground_truth
system_prompt: null # each prompt says how to answer
eval_dataset_name: null
eval_columns: null
loss_type: grpo
max_completion_length: 8192
generation_batch_size: 256 # 32 prompts, in one update
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
num_train_epochs: 4
num_machines: 4
num_processes: 32
vllm_tensor_parallel_size: 4
vllm_gpu_memory_utilization: 0.5
