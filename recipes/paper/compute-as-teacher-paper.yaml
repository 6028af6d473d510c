# Compute as Teacher (arXiv 2509.14234). Second-hand: the model, groups of 8, no answers in training, the initial
# policy as the anchor, and MATH-500 as the test.
# Ours: all else, beta included. The anchor decodes on the first GPU; to serve it, see docs/critics.md.
extends: paper-base
output_dir: runs/compute-as-teacher-paper
plugins:
  - compute-as-teacher: {max_drift: null}

model_name_or_path: Qwen/Qwen3-4B
chat_template_kwargs: {enable_thinking: false}
reward_weights: [0] # the reward only measures
beta: 0.001
generation_batch_size: 256 # 32 prompts, in one update
gradient_accumulation_steps: 8
num_train_epochs: 1
vllm_gpu_memory_utilization: 0.4 # the anchor and the reference model are beside it
