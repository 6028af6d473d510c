"""Launches the Triton kernels of the head and the divergence at a real model's size, for `compile_ahead`."""

import torch

from trl_ext.kernels import triton_ops
from trl_ext.kernels.divergence_tiles import DivergenceFormula, HeadInputs
from trl_ext.kernels.head import LogitTransform, no_gather


def launch_every_kernel():
    """Meta tensors get the tiles of a GPU."""
    for dtype, cap in ((torch.bfloat16, None), (torch.float32, 30)):
        hidden, weight = (torch.empty(rows, 1536, dtype=dtype, device="meta") for rows in (32, 151_936))
        head = HeadInputs(hidden.requires_grad_(), weight, None, LogitTransform(1, cap))
        triton_ops.trainable_head(hidden, weight, hidden.new_empty(32, dtype=torch.int64), None, head.transform)
        triton_ops.head_divergence(*head, head, DivergenceFormula(0, None), no_gather)
        triton_ops.head_top_k(*head, head, 100, False, no_gather)
