# Humanline GRPO (arXiv 2509.24207). The model and the plugin's defaults are those of the paper's maths runs, and the
# loss is from the authors' config. Like the paper it samples once in 64 steps, but the sizes are our own.
extends: base
output_dir: runs/humanline
plugins: [humanline]

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
loss_type: bnpo
epsilon: 0.01
beta: 0.01
use_bias_correction_kl: false
generation_batch_size: 16384 # 2,048 prompts, in 64 updates of 32
