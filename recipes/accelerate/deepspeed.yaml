# ZeRO stage 2: gradients and optimiser state are sharded, and the weights stay whole. See docs/scaling.md.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: "no" # the recipe's bf16 decides
num_machines: 1
num_processes: 8
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 2
