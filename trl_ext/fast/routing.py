"""Routes a model's attention to the layout that each call of the model brings.

Checks what packing assumes about a model: attention of a known form, and other layers that treat tokens one by one.

A trial compares two ways of computing, whose rounding differs, so in half precision it overlooks a small fault. This
check compares numbers that took the same way, and stays sharp.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from trl_ext.fast.attention import AttentionOptions
from trl_ext.fast.packing import PackedSequence
from trl_ext.utils.patching import patch_attributes

_ROUTED_ATTENTION = "trl_ext"


class AttentionLayout(Protocol):
    """Stands in for plain causal attention. A model passes it, or a `PackedSequence`, down as the keyword `trl_ext_layout`."""

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        """From `(1, heads, N, D)` each, to `(N, heads, D)`."""


@contextmanager
def route_attention(model: Any) -> Iterator[None]:
    """Route the model's attention to the layout of each call. With checkpointing, this must span the backward pass."""
    if _attention_implementation(model) == _ROUTED_ATTENTION:
        yield
        return
    with _replace_attention(model, _ROUTED_ATTENTION, partial(_attention, _attention_implementation(model))):
        yield


@contextmanager
def _replace_attention(model: Any, name: str, function: Callable[..., tuple[Tensor, None]]) -> Iterator[None]:
    """The language model's layers call `function`. A vision tower keeps its own attention."""
    AttentionInterface.register(name, function)
    with ExitStack() as stack:
        for config in (model.config, model.config.get_text_config()):
            stack.enter_context(patch_attributes(config, _attn_implementation_internal=name))
        yield


def _attention_implementation(model: Any) -> str:
    return str(model.config.get_text_config()._attn_implementation)


def _read_attention_options(scaling: float | None = None, dropout: float = 0.0, **more: Any) -> AttentionOptions:
    """From the keywords that a layer gives to transformers' attention functions."""
    return AttentionOptions(scaling, dropout, more.get("sliding_window"), more.get("softcap"), more.get("s_aux"))


def _attention(
    loaded_with: str,
    layer: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    trl_ext_layout: PackedSequence | AttentionLayout,
    **keywords: Any,
) -> tuple[Tensor, None]:
    layout, form = trl_ext_layout, _read_attention_options(**keywords)
    if mask is not None or keywords.get("position_bias") is not None:
        raise NotImplementedError("the model's attention has a mask or a bias of its own")
    query, key = query.to(value.dtype), key.to(value.dtype)
    if isinstance(layout, PackedSequence):
        return layout.attend(layer, query, key, value, form, loaded_with)[None], None
    if form.window is not None or form.changes_softmax:
        raise NotImplementedError("the model's attention has a window, a cap or sinks")
    return layout.attend(layer, query, key, value, form.scale, form.dropout)[None], None


_PROBE_ATTENTION = "trl_ext_probe"
_CAUSAL, _UNKNOWN = 0, -1
"""What the probe's mask holds, unless it is the size of a window."""


@torch.no_grad()
def find_packing_problem(model: Any, bare: Any, ids: Tensor, length: int, tolerance: float) -> str | None:
    """Why rows cannot be packed for the model, if they cannot. `bare` is the model without any wrapper.

    The model reads copies of `ids`, each at the same positions, up to `length` tokens. Attention is left out, so
    every layer must make the same of the last copy as of the first. The pass always ends, as sharded weights need.
    """
    copies = max(length // len(ids), 2)
    tokens = ids.repeat(1, copies)
    probe = _Probe(len(ids), tolerance, _attention_implementation(bare))
    AttentionMaskInterface.register(_PROBE_ATTENTION, _described_mask)
    with _replace_attention(bare, _PROBE_ATTENTION, probe.attend):
        model(
            input_ids=tokens,
            position_ids=torch.arange(len(ids), device=ids.device).repeat(1, copies),
            attention_mask=torch.ones_like(tokens),  # without it, transformers would mask each copy from the others
            use_cache=False,
            logits_to_keep=1,
            trl_ext_layout=probe,
        )
    if not probe.faults:
        return "the model does not use transformers' attention interface"
    return next(filter(None, probe.faults), None)


def _described_mask(
    mask_function: Any,
    kv_length: int,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Tensor:
    """So a window shows whatever its size and its name in the config. `use_vmap` marks a model's own addition."""
    kind = _UNKNOWN
    if not use_vmap:
        zero = torch.zeros(1, 1, dtype=torch.int64, device=device)
        queries = torch.tensor([[0], [kv_length // 2], [kv_length - 1]], device=device)
        keys = torch.arange(kv_length, device=device)[None]
        expected = (keys <= queries) & (queries - keys < (local_size or kv_length))
        if (mask_function(zero, zero, queries, keys) == expected).all():
            kind = local_size or _CAUSAL
    return torch.full((1, 1, 1, 1), kind, device=device)


class _Probe:
    """Attention in which each token attends to itself alone, and which notes each layer's fault, or None."""

    def __init__(self, size: int, tolerance: float, loaded_with: str) -> None:
        self._size, self._tolerance, self._loaded_with = size, tolerance, loaded_with
        self.faults: list[str | None] = []

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **keywords: Any
    ) -> tuple[Tensor, None]:
        self.faults.append(self._fault_in_form(mask, keywords) or self._fault_in_states(query, key, value))
        return value.transpose(1, 2).repeat_interleave(query.shape[1] // value.shape[1], dim=2), None

    def _fault_in_form(self, mask: Tensor | None, keywords: dict[str, Any]) -> str | None:
        form = _read_attention_options(**keywords)
        if keywords.get("trl_ext_layout") is not self:
            return "the model does not pass keywords on to its attention"
        if keywords.get("position_bias") is not None:
            return "the model's attention has a bias"
        is_described = mask is not None and mask.shape == (1, 1, 1, 1) and mask.dtype == torch.int64
        if mask is None or not is_described or mask.item() != (form.window or _CAUSAL):
            return "the model's mask is neither causal, nor the window that its attention is told of"
        if form.changes_softmax and self._loaded_with != "eager" and "flash" not in self._loaded_with:
            return f"the model's attention has a cap or sinks, which are not followed under {self._loaded_with}"
        return None

    def _fault_in_states(self, *all_states: Tensor) -> str | None:
        for states in all_states:
            first, last = states[:, :, : self._size].float(), states[:, :, -self._size :].float()
            if not (last - first).norm() <= self._tolerance * first.norm():
                return "outside attention, a token depends on its place or on its neighbours"
        return None
