"""Forward and backward: the head, the divergences and attention beside TRL's, and each twin beside its torch path."""

import os
from functools import partial
from unittest import mock

import torch

from benchmarks.speed import divergence, head
from benchmarks.speed.gpu.workload import ROLLOUTS, texts
from benchmarks.speed.measuring import DEVICE, DTYPE, alternate, now, table
from trl_ext import kernels
from trl_ext.fast.attention import AttentionOptions
from trl_ext.fast.packing import PackedSequence, RolloutInput
from trl_ext.kernels.divergence import compute_divergence, compute_top_k_logps
from trl_ext.testing import tiny_tokenizer

REPEATS = 5


def run(size):
    rows, width = size.kernel_rows, size.kernel_width
    vocabulary, hidden_size = size.model["vocab_size"], size.model["hidden_size"]
    head.compare([(vocabulary, hidden_size)], rows, width, REPEATS)
    divergence.compare(2 * width, vocabulary, hidden_size, REPEATS)

    x = torch.randn(rows, width, device=DEVICE, requires_grad=True)
    y = torch.randn(rows, width, device=DEVICE)
    mask = y > -1
    hidden = torch.randn(rows * width, hidden_size, device=DEVICE, dtype=DTYPE, requires_grad=True)
    weight = 0.02 * torch.randn(vocabulary, hidden_size, device=DEVICE, dtype=DTYPE)
    targets = torch.randint(vocabulary, (rows * width,), device=DEVICE)
    heads = divergence.make_heads(2 * width, vocabulary, hidden_size, is_trained=False)
    calls = {
        "one_pass_head": lambda: kernels.one_pass_head(hidden, weight, targets)[0],
        f"divergence, on {2 * width:,} tokens": lambda: compute_divergence(*heads, 0.5, None),
        f"top_k, on {2 * width:,} tokens": lambda: compute_top_k_logps(*heads, divergence.K, False)[0],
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
    _compare_attention(size)
    return []


def _compare_attention(size):
    """One layer on two groups: as packed rows, and as the padded rows that TRL gives to torch's attention."""
    tokenizer, heads = tiny_tokenizer(), size.model["num_attention_heads"]
    rows = [
        RolloutInput(tuple(tokenizer(prompt)["input_ids"]), tuple(tokenizer(completion)["input_ids"]))
        for prompt in texts(2, 8 * size.prompt_tokens, seed=0)
        for completion in texts(ROLLOUTS, 4 * size.new_tokens, seed=prompt)
    ]
    packing = PackedSequence(rows, DEVICE)
    shape = packing.ids.numel(), size.model["hidden_size"] // heads
    packed = [torch.randn(1, n, *shape, device=DEVICE, dtype=DTYPE, requires_grad=True) for n in (heads, 2, 2)]
    padded = [states[0][:, packing.unpack_index].transpose(0, 1).detach().requires_grad_() for states in packed]
    attend = torch.nn.functional.scaled_dot_product_attention
    calls = {
        "packed": lambda: packing.attend(None, *packed, AttentionOptions(), "sdpa"),
        "padded, causal, without a mask": lambda: attend(*padded, is_causal=True, enable_gqa=True),
    }
    sides = {name: partial(_milliseconds, call, "auto") for name, call in calls.items()}
    alternate(sides, 1)
    table(["attention", "ms"], [[name, f"{ms:.3f}"] for name, (ms,) in alternate(sides, REPEATS).items()])


def _milliseconds(call, setting, _):
    calls = 3
    with mock.patch.dict(os.environ, TRL_EXT_KERNELS=setting):
        start = now()
        for _ in range(calls):
            call().sum().backward()
        return (1000 * (now() - start) / calls,)
