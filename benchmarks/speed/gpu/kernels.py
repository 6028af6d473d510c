"""Each kernel beside its torch path, and beside what TRL would run. A kernel with a gradient is timed with that too."""

import os
from functools import partial
from unittest import mock

import torch

from benchmarks.speed import divergence, head
from benchmarks.speed.gpu.workload import texts
from benchmarks.speed.measuring import DEVICE, DTYPE, alternate, seconds_per_call
from benchmarks.speed.workload import ROLLOUTS
from trl_ext.fast.attention import AttentionOptions
from trl_ext.fast.packing import PackedSequence, RolloutInput
from trl_ext.kernels.page_table import PageTable
from trl_ext.kernels.paged_attention import Pages, paged_attention
from trl_ext.kernels.sampling import sample_tokens
from trl_ext.testing import tiny_tokenizer

OURS, TORCH, TRL, BARE = "trl-ext", "its torch path", "TRL", head.BARE
TRAINED_HEAD = "the head, trained"


def run(size, report):
    """A rehearsal has no Triton, so there a kernel and its torch path are the same."""
    ratios = {}
    for list_cases in (_heads, _draws, _paged_attention, _divergences, _packed_attention):
        for name, sides in list_cases(size):
            times = _time_in_turn(sides)
            figures = "; ".join(f"{side} {milliseconds:.3g} ms" for side, milliseconds in times.items())
            report.note(f"{name}: {figures}")
            ratios |= {f"{name}, over {side}": times[OURS] / times[side] for side in (TORCH, TRL) if side in times}
            if name == TRAINED_HEAD:
                report.figure("head", times[OURS] / times[BARE], figures)
    worst, slower = max(ratios, key=ratios.get), sum(ratio > 1 for ratio in ratios.values())
    report.figure("kernels", ratios[worst], f"{worst}; slower in {slower} of {len(ratios)} comparisons")


def _time_in_turn(sides):
    """Each side's milliseconds. The sides take turns, since a card slows as it warms."""

    def time_once(side, _):
        with mock.patch.dict(os.environ, {"TRL_EXT_KERNELS": "torch"} if side == TORCH else {}):
            return [1000 * seconds_per_call(sides[side], calls=4)]

    medians = alternate({side: partial(time_once, side) for side in sides}, repeats=3)
    return {side: milliseconds for side, [milliseconds] in medians.items()}


def _both_paths(call):
    return {OURS: call, TORCH: call}


def _random(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def _heads(size):
    shape = size.kernel_rows, size.kernel_width, size.model["hidden_size"]
    hidden = (3 * _random(*shape)).requires_grad_()
    for kind in ("trained", "frozen"):
        functions = head.sides(size.model["vocab_size"], shape[2], *shape[:2], kind)
        calls = {side: partial(functions[side], hidden) for side in (OURS, TRL, BARE)}
        yield f"the head, {kind}", _both_paths(calls[OURS]) | calls


def _divergences(size):
    for state in ("trained", "frozen"):
        shape = 2 * size.kernel_width, size.model["vocab_size"], size.model["hidden_size"]
        heads = divergence.make_heads(*shape, is_trained=state == "trained")
        for kind in ("forward KL", "JSD", divergence.TOP_K):
            rivals = {TRL: partial(divergence.trls, kind, *heads), BARE: partial(divergence.bare, *heads)}
            yield f"{kind}, {state}", _both_paths(partial(divergence.ours, kind, *heads)) | rivals


def _draws(size):
    rows = size.prompts * ROLLOUTS
    logits, noise = 3 * _random(rows, size.model["vocab_size"]), torch.rand(rows, 2, device=DEVICE)
    for name, top_k, top_p in (("no filter", 0, 1.0), ("top-p", 0, 0.95), ("top-k and top-p", 50, 0.95)):
        yield f"sample_tokens, {name}", _both_paths(partial(sample_tokens, logits, noise, None, 1.0, top_k, top_p, 0.0))


def _head_counts_and_size(size):
    """The heads of the queries, of the keys and of the values, and the size of one."""
    heads, key_heads = size.model["num_attention_heads"], size.model["num_key_value_heads"]
    return (heads, key_heads, key_heads), size.model["hidden_size"] // heads


def _paged_attention(size):
    """One layer of a decoding step. The times include the launches, which a CUDA graph saves."""
    (counts, head_size), many = _head_counts_and_size(size), size.prompts * ROLLOUTS
    shallow, deep = size.long_prompt_tokens, size.long_prompt_tokens + 2 * size.long_new_tokens
    for rows, length in ((many, shallow), (many, deep), (size.prompts, deep)):
        query, key, value = (_random(rows, count, head_size) for count in counts)
        pages = Pages(key, value)
        pages.resize(1 + rows * length)
        pages.pool.normal_()
        table = torch.arange(1, 1 + rows * length, dtype=torch.int32, device=DEVICE).view(rows, length)
        table = PageTable(table, table.new_full((rows,), length))
        call = partial(paged_attention, query, key, value, pages, table, None, None, None, None)
        yield f"paged_attention, {rows} rows of {length:,}", _both_paths(call)


def _packed_attention(size):
    """One layer on two groups. TRL's padded rows are spared their mask, which would slow them."""
    tokenizer, (counts, head_size) = tiny_tokenizer(), _head_counts_and_size(size)
    rows = [
        RolloutInput(tuple(tokenizer(prompt)["input_ids"]), tuple(tokenizer(completion)["input_ids"]))
        for prompt in texts(2, 8 * size.prompt_tokens, seed=0)
        for completion in texts(ROLLOUTS, 4 * size.new_tokens, seed=prompt)
    ]
    packing = PackedSequence(rows, DEVICE)
    packed = [_random(1, count, packing.ids.numel(), head_size).requires_grad_() for count in counts]
    padded = [states[0][:, packing.unpack_index].transpose(0, 1).detach().requires_grad_() for states in packed]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    sides = {
        OURS: lambda: torch.autograd.grad(packing.attend(None, *packed, AttentionOptions(), "sdpa").sum(), packed),
        TRL: lambda: torch.autograd.grad(attend(*padded).sum(), padded),
    }
    yield "attention with shared prompts", sides
