"""Chooses the kernel for a layer's attention, so that sharing a prompt never displaces a faster one.

A model that was loaded with a FlashAttention keeps it. Any other gets torch's own variable-length FlashAttention where
that fits, which is on a GPU in half precision, once it has matched the torch path on a small input. The rest take the
torch path.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from trl_ext.fast.attention_blocks import attend_in_blocks
from trl_ext.fast.attention_segments import AttentionOptions, Segments
from trl_ext.utils.patching import patch_attributes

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
