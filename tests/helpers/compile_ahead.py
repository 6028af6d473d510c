"""Compiles each Triton kernel for two GPUs, with the argument types of its real launches. It needs no GPU."""

import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trl_ext.kernels import triton_ops
from trl_ext.kernels.divergence import HeadInputs
from trl_ext.kernels.divergence_tiles import DivergenceFormula
from trl_ext.kernels.head import LogitTransform, no_gather

TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.uint8: "*u8", torch.int32: "*i32", torch.int64: "*i64"}
TYPES |= {int: "i32", float: "fp32"}
launches = set()


def record(kernel, like, by_block, *arguments):
    launches.add((kernel, tuple(TYPES[getattr(value, "dtype", type(value))] for value in (*arguments, like.shape[1]))))


triton_ops._launch = record
for dtype in (torch.float32, torch.bfloat16):
    x, mask = torch.ones(2, 3, dtype=dtype, requires_grad=True), torch.ones(2, 3, dtype=torch.bool)
    losses = [
        triton_ops.masked_row_mean(x, mask).sum(),
        triton_ops.token_covariance(x, x, mask).sum(),
        triton_ops.weighted_sum(x, x, mask),
        triton_ops.clipped_surrogate(x, x, x, mask),
        triton_ops.trainable_head(x, x, torch.tensor([0, 1]), None, LogitTransform(1, cap=30))[0].sum(),
    ]
    sum(losses).backward()
sides = (
    x,
    x,
    None,
    LogitTransform(1, cap=30),
    HeadInputs(x.float(), x.float(), None, LogitTransform(1)),
)  # one in bf16, and one in float32
triton_ops.head_divergence(*sides, DivergenceFormula(0, None), no_gather)
triton_ops.head_top_k(*sides, 1, False, no_gather)

for kernel, types in launches:
    signature = dict(zip(kernel.arg_names, (*types, "constexpr"), strict=True))
    ones = {name: 1 for name, kind in signature.items() if kind == "i32"}  # Triton makes an argument of 1 a constant
    for architecture, constants in itertools.product((80, 90), ({}, ones)):
        source = ASTSource(
            kernel, signature | dict.fromkeys(constants, "constexpr"), constants | {"BLOCK": triton_ops.BLOCK}
        )
        assert triton.compile(source, target=GPUTarget("cuda", architecture, 32)).asm["cubin"]
        print(kernel.__name__, architecture, *types)
