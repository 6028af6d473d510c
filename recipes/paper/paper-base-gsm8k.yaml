# paper-base on GSM8K, with its test split held out.
extends: paper-base
output_dir: runs/paper-base-gsm8k

dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
answer_column: answer
eval_dataset_name: null
eval_columns: null
max_completion_length: 1024
