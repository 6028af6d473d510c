# A plain curriculum that follows no paper, so all of this is ours. MATH's levels give the order.
extends: paper-base
output_dir: runs/easy-to-hard-paper
plugins:
  - easy-to-hard:
      column: level
      order: [Level 1, Level 2, Level 3, Level 4, Level 5, "Level ?"] # a few problems have no level

eval_by: [level]
