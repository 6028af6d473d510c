# TempSamp-R1 (arXiv 2509.18056). The authors' configuration: the plugin's defaults, groups of 8, the clip, and a tenth
# for the format.
# Ours: all else. MATH and a text model stand in for their videos. Its reward is 0 or 1, so the softening does nothing
# here: name a graded reward first.
extends: paper-base
output_dir: runs/tempsamp-paper
plugins: [tempsamp]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
reward_funcs: [math_answer, answer_format]
reward_weights: [1, 0.1]
epsilon: 0.2
epsilon_high: 0.28
