extends: proving-ground
output_dir: runs/discovered-po
num_iterations: 2     # the drift is 0 in a batch's first update
loss_type: dapo       # a mean over tokens
scale_rewards: group  # alpha and beta assume advantages of unit scale
plugins:
  - discovered-po
