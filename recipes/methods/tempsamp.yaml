# TempSamp-R1 (arXiv 2509.18056). From the authors' config: the group, the clip, and a tenth for the format.
# The softening matters only for a graded reward, such as their temporal overlap: name yours first.
extends: base
output_dir: runs/tempsamp
plugins: [tempsamp]
solution_column: answer # GSM8K's answers are worked solutions

reward_funcs: [math_answer, answer_format]
reward_weights: [1, 0.1]
epsilon: 0.2
epsilon_high: 0.28
beta: 0
