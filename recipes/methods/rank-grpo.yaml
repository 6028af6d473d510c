# Rank-GRPO (arXiv 2510.20150). From the authors' code: lists of 20, the clip, beta, groups of 8, and a mean over each
# micro-batch's tokens. They recommend films, with a model that was first fine-tuned to write such lists. Any data will
# do whose answer_column holds a list of the relevant items.
extends: base
output_dir: runs/rank-grpo
plugins: [rank-grpo]

model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dataset_name: stanfordnlp/web_questions
dataset_config: default
answer_column: answers
system_prompt: List 20 possible answers, the likeliest first. Write one on each line, and nothing else.
reward_funcs: [list_hits]

loss_type: bnpo
beta: 0.001
use_bias_correction_kl: false
epsilon: 0.06
epsilon_high: 0.08
