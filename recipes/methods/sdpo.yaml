# SDPO (arXiv 2601.20802). From the authors' science runs: the model, the threshold, the learning rate, and 32 prompts of
# 8 rollouts in one update. On code they use `mix: 1, top_k: 20, rate: 0.01`, with the tests' output as feedback.
extends: base
output_dir: runs/sdpo
plugins: [sdpo]

model_name_or_path: Qwen/Qwen3-8B
correct_threshold: 0.5
loss_type: grpo # a token mean in each row, and then a mean over all rows
beta: 0
vllm_importance_sampling_correction: false # under vLLM, `sampler_cap` takes its place
learning_rate: 1e-5
num_generations: 8
generation_batch_size: 256
per_device_train_batch_size: 1
gradient_accumulation_steps: 256 # on one GPU; divide it by the number of GPUs
