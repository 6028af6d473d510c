# FSPO (arXiv 2505.24630). The authors' scripts: the model, groups of 8, the learning rate and beta.
# Ours: all else. MATH's solutions stand in for HotpotQA's passages as evidence, and a small model on the first GPU for
# the entailment model HHEM. It rules on every sentence, which is slow: serve it (docs/critics.md).
extends: paper-base
output_dir: runs/fspo-paper
plugins:
  - fspo:
      column: solution
      verifier: {type: model, model: Qwen/Qwen2.5-1.5B-Instruct, batch_size: 32}

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
system_prompt: Reason between <think> and </think>. Then put the final answer in \boxed{}.
beta: 0.001
learning_rate: 5e-7
generation_batch_size: 256 # 32 prompts, in one update
gradient_accumulation_steps: 8
num_train_epochs: 1
vllm_gpu_memory_utilization: 0.3 # the reference model is gathered whole beside it
vllm_tensor_parallel_size: 2
