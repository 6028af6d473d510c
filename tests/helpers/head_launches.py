"""Launches the Triton kernels of the head and the divergence, for `compile_ahead`."""

import torch

from trl_ext.kernels import triton_ops
from trl_ext.kernels.divergence_tiles import DivergenceFormula, HeadInputs
from trl_ext.kernels.head import LogitTransform, no_gather


def launch_every_kernel():
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.ones(2, 3, dtype=dtype, requires_grad=True)
        triton_ops.trainable_head(x, x, torch.tensor([0, 1]), None, LogitTransform(1, cap=30))[0].sum().backward()
    sides = x, x, None, LogitTransform(1, cap=30), HeadInputs(x.float(), x.float(), None, LogitTransform(1))
    triton_ops.head_divergence(*sides, DivergenceFormula(0, None), no_gather)
    triton_ops.head_top_k(*sides, 1, False, no_gather)
