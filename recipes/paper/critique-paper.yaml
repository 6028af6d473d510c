# Critique-GRPO (arXiv 2506.03106). The authors' script: the model, the critique, the batch, the length, the learning
# rate, the entropy bonus and the loss.
# Ours: the data, the held-out set and the steps.
extends: paper-base
output_dir: runs/critique-paper
plugins: [critique]

model_name_or_path: Qwen/Qwen2.5-7B
dataset_name: open-r1/OpenR1-Math-220k
answer_column: answer
loss_type: dr_grpo # a sum over tokens, divided by a constant
scale_rewards: none # as the script asks; its code divides by the standard deviation all the same
epsilon: 1 # these two switch clipping off
epsilon_high: 1e9
entropy_coef: 0.001
max_completion_length: 6144
generation_batch_size: 1024 # 128 prompts, in updates of 64
per_device_train_batch_size: 2
gradient_accumulation_steps: 32
max_steps: 800
