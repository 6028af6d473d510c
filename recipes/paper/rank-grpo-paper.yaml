# Rank-GRPO (arXiv 2510.20150). The authors' code: the model's size, lists of 20, the clip, beta, groups of 8 and the
# loss.
# Ours: all else. WebQuestions stands in for their film recommendations, which need a catalogue and a model that was
# first fine-tuned to write such lists.
extends: paper-base
output_dir: runs/rank-grpo-paper
plugins: [rank-grpo]

model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dataset_name: stanfordnlp/web_questions
prompt_column: question
answer_column: answers
system_prompt: List 20 possible answers, the likeliest first. Write one on each line, and nothing else.
reward_funcs: [list_hits]
eval_dataset_name: null
eval_columns: null
loss_type: bnpo
beta: 0.001
use_bias_correction_kl: false
epsilon: 0.06
epsilon_high: 0.08
max_completion_length: 512
