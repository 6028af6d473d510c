# D³S (arXiv 2509.22115). Second-hand: the model. Unverified: groups of 32, and the plugin's defaults.
# Ours: all else. Our sources do not name the data.
extends: paper-base
output_dir: runs/d3s-paper
plugins: [d3s]

model_name_or_path: Qwen/Qwen2.5-Math-7B
dataset_name: agentica-org/DeepScaleR-Preview-Dataset
answer_column: answer
loss_type: dapo # a mean over the tokens that are kept
num_generations: 32
generation_batch_size: 2048 # 64 prompts, in one update
gradient_accumulation_steps: 64
num_train_epochs: 1
