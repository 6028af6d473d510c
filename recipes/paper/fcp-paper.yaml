# The online stage of the feedback-conditional policy (arXiv 2509.22638). The authors' script: Big-Math, the batch, the
# length, the optimiser and the loss.
# Ours: the steps, and the held-out set, whose prompts have no praise. This model stands in for one that has had their
# SFT on `<EF>feedback</EF>question`, and a frozen copy on the first GPU for their critic, gpt-5-nano. That is slow:
# use an endpoint (docs/critics.md).
extends: paper-base
output_dir: runs/fcp-paper
plugins:
  - fcp: {max_drift: null}

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: SynthLabsAI/Big-Math-RL-Verified
answer_column: answer
reward_weights: [0] # the reward only measures
loss_type: dapo
weight_decay: 0.01
max_completion_length: 4096
num_generations: 4
generation_batch_size: 256 # 64 prompts, in one update
gradient_accumulation_steps: 8
max_steps: 500
vllm_gpu_memory_utilization: 0.45 # the critic is beside it
