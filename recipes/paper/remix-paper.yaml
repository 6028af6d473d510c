# ReMix on GRPO (arXiv 2507.06892). Second-hand: the model's size, the plugin's options, and two updates on each batch.
# Ours: all else, beta and the entropy bonus included. Our sources name neither the model nor the data.
extends: paper-base
output_dir: runs/remix-paper
plugins:
  - remix: {new_reference: true, lagged_anchor: true}

model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
dataset_name: agentica-org/DeepScaleR-Preview-Dataset
answer_column: answer
num_iterations: 2
beta: 0.001
entropy_coef: 0.001
max_completion_length: 8192
max_steps: 400 # 200 batches, of which 50 are mixed
