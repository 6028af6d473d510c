"""What an attention kernel is given: runs of queries, each with its own keys, and the form of the layer's attention.

The torch path, for any device and dtype: one call for each block of a segment's queries.

Chooses the kernel for a layer's attention, so that sharing a prompt never displaces a faster one.

A model that was loaded with a FlashAttention keeps it. Any other gets torch's own variable-length FlashAttention where
that fits, which is on a GPU in half precision, once it has matched the torch path on a small input. The rest take the
torch path.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from trl_ext.utils.patching import patch_attributes


class AttentionOptions(NamedTuple):
    """How one layer attends, besides causally."""

    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None
    """The most keys that a query sees, its own included."""
    cap: float | None = None
    """A score s becomes cap · tanh(s / cap)."""
    sinks: Tensor | None = None
    """`(heads,)`: the score of one more key, whose value is 0."""

    @property
    def changes_softmax(self) -> bool:
        return self.cap is not None or self.sinks is not None


class Segments:
    """Consecutive runs of queries, and of keys. A run's queries belong to its last keys, and see the keys up to theirs.

    That is the layout of variable-length FlashAttention, whose causal mask is aligned to the bottom right.
    """

    def __init__(self, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> None:
        self.queries, self.keys = list(queries), list(keys)
        """The length of each run."""
        self.query_edges, self.key_edges = (
            torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(device) for lengths in (queries, keys)
        )
        self.masks: dict[tuple[int | None, torch.dtype], Tensor] = {}
        """The torch path's masks, by window and dtype, which all layers share."""


_FEWEST_QUERIES, _MOST_QUERIES = 64, 512


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, segments: Segments, form: AttentionOptions) -> Tensor:
    """From `(queries, heads, D)` and twice `(keys, key heads, D)`, to `(queries, heads, D)`."""
    outputs = []
    runs = zip(*map(torch.split, (query, key, value), (segments.queries, segments.keys, segments.keys)), strict=True)
    for queries, keys, values in runs:
        is_within_window = form.window is None or len(keys) <= form.window
        if len(queries) == len(keys) and is_within_window and not form.changes_softmax:
            outputs.append(_attend(queries, keys, values, None, form))
            continue
        seen = len(keys) - len(queries)
        for block in torch.split(queries, _block_size(min(len(keys), form.window or len(keys)))):
            first = 0 if form.window is None else max(seen + 1 - form.window, 0)
            seen += len(block)
            mask = _mask(segments, form.window, query)[-len(block) :, first - seen :]
            outputs.append(_attend(block, keys[first:seen], values[first:seen], mask, form))
    return torch.cat(outputs)


def _block_size(keys: int) -> int:
    """A block computes half of its own square in vain, so it is kept to a small part of the keys that it sees."""
    return min(max(keys // 8, _FEWEST_QUERIES), _MOST_QUERIES)


def _mask(segments: Segments, window: int | None, like: Tensor) -> Tensor:
    """0 where a key is seen, and else −∞. Every block's mask is a bottom right corner of this one."""
    if (window, like.dtype) not in segments.masks:
        keys = max(segments.keys)
        columns = torch.arange(keys, device=like.device)
        distance = columns[-_block_size(keys) :, None] - columns
        is_hidden = (distance < 0) | (distance >= (window or keys))
        segments.masks[window, like.dtype] = like.new_zeros(distance.shape).masked_fill(is_hidden, -math.inf)
    return segments.masks[window, like.dtype]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, form: AttentionOptions) -> Tensor:
    """One block, with the tokens in the first dimension. Without a mask it is a causal square."""
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    if not query.is_cpu or form.changes_softmax:  # a GPU's lean kernel for masks and for fp32 lacks grouped heads
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    if mask is not None and form.changes_softmax:
        return _by_formula(query, key, value, mask, form)[0].transpose(0, 1)
    if mask is not None and not query.is_cpu:  # that kernel also needs the mask to start at an aligned address
        mask = mask.clone()
    is_grouped = query.shape[1] != key.shape[1]
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, form.dropout, is_causal=mask is None, scale=form.scale, enable_gqa=is_grouped
    )
    return output[0].transpose(0, 1)


def _by_formula(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, form: AttentionOptions) -> Tensor:
    """With a cap or sinks, which torch's own attention lacks."""
    scores = query @ key.transpose(2, 3) * (query.shape[3] ** -0.5 if form.scale is None else form.scale)
    if form.cap is not None:
        scores = form.cap * (scores / form.cap).tanh()
    scores = scores + mask
    if form.sinks is not None:
        scores = torch.cat([scores, form.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(dim=3, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.shape[2]]
    return torch.nn.functional.dropout(weights.to(value.dtype), form.dropout) @ value


AttentionKernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionOptions], Tensor]
"""From `(queries, heads, D)` and twice `(keys, key heads, D)`, to `(queries, heads, D)`."""


def choose_kernel(
    layer: Any, loaded_with: str, query: Tensor, value: Tensor, form: AttentionOptions
) -> AttentionKernel:
    """`loaded_with` is the model's own `attn_implementation`."""
    if "flash" in loaded_with:
        return functools.partial(_models_own_flash, layer, loaded_with)
    if form.changes_softmax or not _torch_flash_fits(query, value):
        return attend_in_blocks
    if _torch_flash_is_right(query.device, query.dtype, query.shape[2]):
        return _torch_flash
    return attend_in_blocks


def _models_own_flash(
    layer: Any, name: str, query: Tensor, key: Tensor, value: Tensor, segments: Segments, form: AttentionOptions
) -> Tensor:
    with patch_attributes(layer.config, _attn_implementation_internal=name):  # by which transformers finds the library
        output: Tensor = AttentionInterface()[name](
            layer,
            *(states.transpose(0, 1)[None] for states in (query, key, value)),
            None,
            is_causal=True,
            scaling=form.scale,
            dropout=form.dropout,
            sliding_window=form.window,
            softcap=form.cap,
            s_aux=form.sinks,
            cu_seq_lens_q=segments.query_edges,
            cu_seq_lens_k=segments.key_edges,
            max_length_q=max(segments.queries),
            max_length_k=max(segments.keys),
        )[0]
    return output[0]


def _torch_flash_fits(query: Tensor, value: Tensor) -> bool:
    size = query.shape[2]
    if not query.is_cuda or size != value.shape[2] or size % 8:
        return False
    sample = query.new_empty(1, 1, 8, size).requires_grad_()  # some GPUs run large heads forward, but not backward
    question = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, True, False)
    return torch.backends.cuda.can_use_flash_attention(question)


def _torch_flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, form: AttentionOptions) -> Tensor:
    """The operator beneath `torch.nn.attention.varlen`, which older releases lack, and which takes no dropout."""
    window = {} if form.window is None else {"window_size_left": form.window - 1, "window_size_right": 0}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *(states.contiguous() for states in (query, key, value)),
        segments.query_edges,
        segments.key_edges,
        max(segments.queries),
        max(segments.keys),
        dropout_p=form.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=form.scale,
        **window,
    )[0]
    return output


@functools.cache
def _torch_flash_is_right(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    try:
        for form in (AttentionOptions(), AttentionOptions(scale=0.5 * head_size**-0.5, window=3)):
            actual = _on_example(_torch_flash, form, device, dtype, head_size)
            expected = _on_example(attend_in_blocks, form, device, dtype, head_size)
            if not all((a - b).norm() <= 3e-2 * b.norm() for a, b in zip(actual, expected, strict=True)):
                raise ValueError("its result differs from the torch path's")
    except Exception as error:  # a driver or the kernel itself
        message = f"Variable-length FlashAttention failed its self-check, so a slower path is used instead: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def _on_example(
    kernel: AttentionKernel, form: AttentionOptions, device: torch.device, dtype: torch.dtype, head_size: int
) -> list[Tensor]:
    """The output, and the gradients for the queries, keys and values."""
    generator, segments = torch.Generator().manual_seed(0), Segments([9, 4, 1], [9, 10, 7], device)

    def random(tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, head_size, generator=generator).to(device, dtype).requires_grad_()

    outside_any_checkpoint = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), outside_any_checkpoint:
        query, key, value = random(14, 4), random(26, 2), random(26, 2)
        output = kernel(query, key, value, segments, form)
        gradients = torch.autograd.grad(output, (query, key, value), random(14, 4).to(output.dtype))
    return [tensor.detach().float() for tensor in (output, *gradients)]
