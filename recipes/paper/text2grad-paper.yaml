# Text2Grad (arXiv 2505.22338), without its value head. The authors' runs on question answering: the model's family and
# size, the data, no reward, one rollout a prompt, whitened spans and the KL weight. Four updates on each batch, and
# the learning rate, are from their summaries.
# Ours: the batch, the length, the steps and the decay. The policy stands in for their tuned annotator
# (docs/critics.md). Nothing is held out, since these prompts have no answer that a reward could check.
extends: paper-base
output_dir: runs/text2grad-paper
plugins:
  - text2grad: {outcome_weight: 0, whiten: true, decay: 0.95, kl_weight: 0.05, critic: policy}

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
prompt_column: prompt
answer_column: answer
system_prompt: You are a helpful assistant.
reward_funcs: []
eval_every: null
eval_dataset_name: null
eval_columns: null
num_iterations: 4
max_completion_length: 1024
num_generations: 1
generation_batch_size: 16 # 16 prompts, in one update
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
max_steps: 4000
vllm_gpu_memory_utilization: 0.3 # the reference model is gathered whole beside it
vllm_tensor_parallel_size: 2
