# FSPO (arXiv 2505.24630). From the authors' script: the group, the KL weight and the learning rate. They train on questions
# with passages as evidence, and verify with HHEM. Here GSM8K's worked solution is the evidence, and the initial model verifies.
extends: base
output_dir: runs/fspo
plugins:
  - fspo: {column: answer}

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
system_prompt: Reason between <think> and </think>. Then put the final answer in \boxed{}.
beta: 0.001
learning_rate: 5e-7
