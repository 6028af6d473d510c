# Of the combinations tried on the proving ground's tuning seeds, the one that needed the fewest tokens to match plain
# GRPO. docs/results.md has the figures. It is a result about that task, and no advice about yours.
extends: proving-ground
output_dir: runs/best-combination
plugins: [ahpo, history-resampling]
