# The online stage of the feedback-conditional policy (arXiv 2509.22638). From the authors' code: 64 prompts of 4 rollouts,
# the learning rate, a mean over tokens, and no KL. Their critic is gpt-5-nano; for such an endpoint, see docs/critics.md.
extends: base
output_dir: runs/fcp
plugins:
  - fcp:
      critic: {type: model, model: Qwen/Qwen2.5-7B-Instruct}

model_name_or_path: Qwen/Qwen2.5-7B # put your own here, after SFT on <EF>feedback</EF>question -> response
reward_funcs: []
num_generations: 4
loss_type: dapo
beta: 0
