"""Forward and backward: the head beside TRL's, and each kernel's Triton twin beside its torch path."""

import os
from functools import partial
from unittest import mock

import torch

from benchmarks import head
from benchmarks.measuring import DEVICE, DTYPE, alternate, now, table
from trl_ext import kernels

REPEATS = 5


def run(size):
    rows, width = size.kernel_rows, size.kernel_width
    vocabulary, hidden_size = size.model["vocab_size"], size.model["hidden_size"]
    head.compare([(vocabulary, hidden_size)], rows, width, REPEATS)

    x = torch.randn(rows, width, device=DEVICE, requires_grad=True)
    y = torch.randn(rows, width, device=DEVICE)
    mask = y > -1
    hidden = torch.randn(rows * width, hidden_size, device=DEVICE, dtype=DTYPE, requires_grad=True)
    weight = 0.02 * torch.randn(vocabulary, hidden_size, device=DEVICE, dtype=DTYPE)
    targets = torch.randint(vocabulary, (rows * width,), device=DEVICE)
    calls = {
        "one_pass_head": lambda: kernels.one_pass_head(hidden, weight, targets)[0],
        "clipped_surrogate": lambda: kernels.clipped_surrogate(x, y, y, mask, 0.8, 1.2),
        "weighted_sum": lambda: kernels.weighted_sum(x, y, mask),
        "masked_row_mean": lambda: kernels.masked_row_mean(x, mask),
        "token_covariance": lambda: kernels.token_covariance(x, y, mask),
    }
    lines = []
    for name, call in calls.items():
        # "auto" is Triton on a GPU, and torch again in a rehearsal.
        sides = {setting: partial(_milliseconds, call, setting) for setting in ("torch", "auto")}
        alternate(sides, 1)  # compiles the twin, and checks it
        lines.append([name, *(f"{figure:.3f}" for (figure,) in alternate(sides, REPEATS).values())])
    table([f"{rows * width:,} tokens", "torch path, ms", "as dispatched, ms"], lines)
    return []


def _milliseconds(call, setting, _):
    calls = 3
    with mock.patch.dict(os.environ, TRL_EXT_KERNELS=setting):
        start = now()
        for _ in range(calls):
            call().sum().backward()
        return (1000 * (now() - start) / calls,)
