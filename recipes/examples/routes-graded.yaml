# `routes-text` with partial credit: the share of the waypoints that a walk reached. 1 is correct.
extends: routes-text
output_dir: runs/routes-graded
reward_funcs: [trl_ext.tasks.routes_text:waypoints_reached]
