# paper-base on the generated task `routes`, which stands in for environments that we do not ship. Put your own
# environment_factory, data and system_prompt in its place (docs/agents.md).
extends: paper-base
output_dir: runs/paper-base-routes

dataset_name: task:routes
environment_factory: trl_ext.tasks.routes:Routes
prompt_column: prompt
answer_column: answer
system_prompt: >-
  You walk a graph with the nodes A to T. Each has an edge to the next letter, T has one to A, and there are hidden
  shortcuts. The task A[D][K] means: start at A, reach D, and then reach K. Call the tool once for each move. It names
  the waypoint that is due. You have 16 moves, and a move along no edge ends the walk. Stop at [arrived] or [lost].
reward_funcs: []
eval_dataset_name: null
eval_columns: null
max_completion_length: 1024 # of a whole episode
