# paper-base on DAPO-Math-17k, in Open R1's copy without repeated rows, with AIME 2024 held out.
extends: paper-base
output_dir: runs/paper-base-dapo

dataset_name: open-r1/DAPO-Math-17k-Processed
prompt_column: prompt
answer_column: reward_model.ground_truth
eval_dataset_name: HuggingFaceH4/aime_2024
eval_samples: 32 # of each of 30 prompts
