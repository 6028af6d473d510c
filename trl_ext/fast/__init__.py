"""The fast paths, which make a training step cheaper by skipping work that cannot change the gradient.

`paths` decides which fast paths a run can use. `packing`, `attention` and `routing` implement `shared_prompt`, and
`sampler` lists the modules of `group_sampler`. The kernel of `one_pass_head` is in `trl_ext.kernels.head`.
"""
