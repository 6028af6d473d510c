"""Attention kernels for a packed sequence, and the choice between them.

The choice makes sure that sharing a prompt never costs the model a faster kernel:

1. A model that was loaded with a FlashAttention keeps it, through that library's variable-length function.
2. Any other model uses torch's variable-length FlashAttention on a GPU in half precision. At first use this kernel must
   match the blockwise kernel on a small input, or it is replaced with a warning.
3. All remaining cases use the blockwise kernel, `attend_in_blocks`. So does a layer with a soft cap or attention sinks,
   unless the model was loaded with a FlashAttention.

The CPU tests compare the blockwise kernel with a float64 formula, and run the other two against stand-ins.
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

from trl_ext.utils.devices import upload_arrays
from trl_ext.utils.patching import patch_attributes

_MIN_BLOCK_QUERIES, _MAX_BLOCK_QUERIES = 64, 512


class AttentionOptions(NamedTuple):
    """The options of one layer's causal attention."""

    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None
    """The size of the sliding window: the most keys that a query attends to, including its own key."""
    cap: float | None = None
    """The soft cap, which turns a score s into cap · tanh(s / cap)."""
    sinks: Tensor | None = None
    """Attention sinks, `(heads,)`: for each head, the score of an extra key whose value is 0."""

    @property
    def changes_softmax(self) -> bool:
        return self.cap is not None or self.sinks is not None


class Segments:
    """Divides the queries and the keys into consecutive segments. Each segment's queries attend only to its keys.

    A segment can have more keys than queries. Its queries then belong to its last keys, and each query attends to the
    keys up to its own. This is the layout of variable-length FlashAttention, whose causal mask is aligned to the bottom
    right.
    """

    def __init__(self, queries: Sequence[int], keys: Sequence[int], device: torch.device | str) -> None:
        self.queries, self.keys = list(queries), list(keys)
        """The number of queries and of keys in each segment."""
        offsets = [np.cumsum([0, *lengths]) for lengths in (queries, keys)]
        self.query_offsets, self.key_offsets = upload_arrays(offsets, torch.device(device), np.int32)
        self.masks: dict[tuple[int | None, torch.dtype], Tensor] = {}
        """The blockwise kernel's masks by window and dtype, cached here so that all layers share them."""


AttentionKernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionOptions], Tensor]
"""Maps queries `(queries, heads, D)` and keys and values `(keys, key heads, D)` to outputs `(queries, heads, D)`."""


def choose_kernel(
    layer: Any, implementation: str, query: Tensor, value: Tensor, options: AttentionOptions
) -> AttentionKernel:
    """Return the fastest kernel that supports this layer. `implementation` is the model's `attn_implementation`."""
    if "flash" in implementation:
        return functools.partial(_attend_with_model_flash, layer, implementation)
    if options.changes_softmax or not _torch_flash_fits(query, value):
        return attend_in_blocks
    if _torch_flash_is_right(query.device, query.dtype, query.shape[2]):
        return _torch_flash
    return attend_in_blocks


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Compute attention one block of queries at a time. This `AttentionKernel` works on any device and dtype."""
    if query.is_cpu and query.element_size() == 2:  # on short segments, a CPU's backward pass is faster in float32
        with torch.autocast("cpu", enabled=False):
            return attend_in_blocks(query.float(), key.float(), value.float(), segments, options).to(query.dtype)
    outputs = []
    per_segment = zip(
        *map(torch.split, (query, key, value), (segments.queries, segments.keys, segments.keys)), strict=True
    )
    for queries, keys, values in per_segment:
        is_within_window = options.window is None or len(keys) <= options.window
        if len(queries) == len(keys) and is_within_window and not options.changes_softmax:
            outputs.append(_attend_block(queries, keys, values, None, options))
            continue
        key_end = len(keys) - len(queries)
        for block in torch.split(queries, _block_size(min(len(keys), options.window or len(keys)))):
            key_start = 0 if options.window is None else max(key_end + 1 - options.window, 0)
            key_end += len(block)
            mask = _get_causal_mask(segments, options.window, query)[-len(block) :, key_start - key_end :]
            outputs.append(_attend_block(block, keys[key_start:key_end], values[key_start:key_end], mask, options))
    return torch.cat(outputs)


def _block_size(num_keys: int) -> int:
    """Return the number of queries in a block that attends to `num_keys` keys.

    Half of the scores between a block's queries and their own keys are computed only to be masked. Keeping the block
    small next to `num_keys` limits that waste.
    """
    return min(max(num_keys // 8, _MIN_BLOCK_QUERIES), _MAX_BLOCK_QUERIES)


def _get_causal_mask(segments: Segments, window: int | None, like: Tensor) -> Tensor:
    """Return the additive mask: 0 for a visible key, and −∞ for a hidden key.

    The mask of every block is a bottom right corner of this mask.
    """
    if (window, like.dtype) not in segments.masks:
        num_keys = max(segments.keys)
        columns = torch.arange(num_keys, device=like.device)
        distance = columns[-_block_size(num_keys) :, None] - columns
        is_hidden = (distance < 0) | (distance >= (window or num_keys))
        segments.masks[window, like.dtype] = like.new_zeros(distance.shape).masked_fill(is_hidden, -math.inf)
    return segments.masks[window, like.dtype]


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    """Compute attention for one block, with tokens in the first dimension. No mask means plain causal attention."""
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    # A GPU runs masks and fp32 on its memory-efficient kernel, which does not support grouped-query attention.
    if not query.is_cpu or options.changes_softmax:
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    if mask is not None and options.changes_softmax:
        return _attend_eagerly(query, key, value, mask, options)[0].transpose(0, 1)
    if mask is not None and not query.is_cpu:  # that kernel also needs the mask to start at an aligned address
        mask = mask.clone()
    is_grouped = query.shape[1] != key.shape[1]
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=is_grouped
    )
    return output[0].transpose(0, 1)


def _attend_eagerly(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Compute attention step by step, for a soft cap or sinks, which `scaled_dot_product_attention` lacks."""
    scores = query @ key.transpose(2, 3) * (query.shape[3] ** -0.5 if options.scale is None else options.scale)
    if options.cap is not None:
        scores = options.cap * (scores / options.cap).tanh()
    scores = scores + mask
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(dim=3, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.shape[2]]
    return torch.nn.functional.dropout(weights.to(value.dtype), options.dropout) @ value


def _attend_with_model_flash(
    layer: Any,
    implementation: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    options: AttentionOptions,
) -> Tensor:
    """Compute attention with the FlashAttention library that the model was loaded with."""
    # transformers finds the library by this attribute of the config.
    with patch_attributes(layer.config, _attn_implementation_internal=implementation):
        output: Tensor = AttentionInterface()[implementation](
            layer,
            *(states.transpose(0, 1)[None] for states in (query, key, value)),
            None,
            is_causal=True,
            scaling=options.scale,
            dropout=options.dropout,
            sliding_window=options.window,
            softcap=options.cap,
            s_aux=options.sinks,
            cu_seq_lens_q=segments.query_offsets,
            cu_seq_lens_k=segments.key_offsets,
            max_length_q=max(segments.queries),
            max_length_k=max(segments.keys),
        )[0]
    return output[0]


def _torch_flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    """Compute attention with torch's variable-length FlashAttention.

    This calls the underlying operator, because `torch.nn.attention.varlen` takes no dropout and older releases of torch
    lack it.
    """
    window = {} if options.window is None else {"window_size_left": options.window - 1, "window_size_right": 0}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *(states.contiguous() for states in (query, key, value)),
        segments.query_offsets,
        segments.key_offsets,
        max(segments.queries),
        max(segments.keys),
        dropout_p=options.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=options.scale,
        **window,
    )[0]
    return output


def _torch_flash_fits(query: Tensor, value: Tensor) -> bool:
    """Return whether torch's FlashAttention supports this device, dtype and head size, forward and backward."""
    head_size = query.shape[2]
    if not query.is_cuda or head_size != value.shape[2] or head_size % 8:
        return False
    sample = query.new_empty(1, 1, 8, head_size).requires_grad_()  # some GPUs can run large heads only forward
    params = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, True, False)
    return torch.backends.cuda.can_use_flash_attention(params)


@functools.cache
def _torch_flash_is_right(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Return whether torch's FlashAttention matches the blockwise kernel on a small input, and warn if it does not."""
    try:
        for options in (AttentionOptions(), AttentionOptions(scale=0.5 * head_size**-0.5, window=3)):
            actual = _run_on_example(_torch_flash, options, device, dtype, head_size)
            expected = _run_on_example(attend_in_blocks, options, device, dtype, head_size)
            if not all((a - b).norm() <= 3e-2 * b.norm() for a, b in zip(actual, expected, strict=True)):
                raise ValueError("its result differs from plain attention's")
    except Exception as error:  # from the driver or from the kernel
        message = f"Variable-length FlashAttention failed its self-check, so a slower path is used instead: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def _run_on_example(
    kernel: AttentionKernel, options: AttentionOptions, device: torch.device, dtype: torch.dtype, head_size: int
) -> list[Tensor]:
    """Run a kernel on a small fixed input. Return the output and the gradients of the queries, keys and values."""
    generator, segments = torch.Generator().manual_seed(0), Segments([9, 4, 1], [9, 10, 7], device)

    def random(tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, head_size, generator=generator).to(device, dtype).requires_grad_()

    bypass_checkpointing = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), bypass_checkpointing:
        query, key, value = random(14, 4), random(26, 2), random(26, 2)
        output = kernel(query, key, value, segments, options)
        gradients = torch.autograd.grad(output, (query, key, value), random(14, 4).to(output.dtype))
    return [tensor.detach().float() for tensor in (output, *gradients)]
