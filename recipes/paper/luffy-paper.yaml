# LUFFY (arXiv 2504.14945). The authors' script: their copy of Qwen2.5-Math-7B with a longer context, their data with
# its teacher's traces, the batch, the length, the learning rate, the entropy bonus and the loss.
# Ours: the steps, the held-out set and its system prompt. The training prompts bring their own.
extends: paper-base
output_dir: runs/luffy-paper
plugins: [luffy]

model_name_or_path: Elliott/Qwen2.5-Math-7B-16k-think
dataset_name: Elliott/Openr1-Math-46k-8192
prompt_column: prompt
answer_column: reward_model.ground_truth
solution_column: target
system_prompt: Think between <think> and </think>. Then give your solution, with the final answer in \boxed{}.
loss_type: dr_grpo # the authors do not divide by the rows, so here the same entropy bonus weighs more
scale_rewards: none
epsilon: 1 # these two switch clipping off
epsilon_high: 1e9
entropy_coef: 0.001
max_completion_length: 8192
generation_batch_size: 1024 # 128 prompts, in updates of 64
per_device_train_batch_size: 2
gradient_accumulation_steps: 32
max_steps: 1000
