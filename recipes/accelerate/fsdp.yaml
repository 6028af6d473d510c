# Weights, gradients and optimiser state sharded over the GPUs. See docs/scaling.md.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: "no" # the recipe's bf16 decides
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
