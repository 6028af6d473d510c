# max@k (arXiv 2510.23393). The paper's: the model, groups of 8, the clip, beta, the length and three updates on each
# batch.
# Ours: all else, k and max_drift included. The hits of a list on WebQuestions stand in for their graded reward on
# code, whose tests need a sandbox.
extends: paper-base
output_dir: runs/max-at-k-paper
plugins:
  - max-at-k: {k: 4, max_drift: 0.2}

model_name_or_path: Qwen/Qwen2.5-Coder-7B-Instruct
dataset_name: stanfordnlp/web_questions
prompt_column: question
answer_column: answers
system_prompt: List 10 possible answers, the likeliest first. Write one on each line, and nothing else.
reward_funcs: [list_hits]
eval_dataset_name: null
eval_columns: null
num_iterations: 3
epsilon: 0.2
beta: 0.01
max_completion_length: 256
vllm_gpu_memory_utilization: 0.35 # the reference model is gathered whole beside it
