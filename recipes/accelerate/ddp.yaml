# A whole copy of the model on each GPU. Set num_processes, and for several machines the keys in docs/scaling.md.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no" # the recipe's bf16 decides
num_machines: 1
num_processes: 8
