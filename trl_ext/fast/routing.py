"""Routes a model's attention layers to our own attention, and checks that the model allows that.

Inside `route_attention`, each call of the model passes a layout as the keyword `trl_ext_layout`: a `PackedSequence` for
a packed pass, or one of the sampler's in `kv_cache.py`. transformers hands the keyword down to every attention layer,
and the layout computes the attention. `find_packing_problem` checks the assumptions behind this on the user's model.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from trl_ext.fast.attention import AttentionOptions
from trl_ext.utils.patching import patch_attributes

_ROUTED_ATTENTION = "trl_ext"
_PROBE_ATTENTION = "trl_ext_probe"
_CAUSAL, _UNKNOWN = 0, -1
"""The codes that `_describe_mask` returns for a causal and an unknown mask. A positive code is a window's size."""


class AttentionLayout(Protocol):
    """An object that computes causal attention in a layer's place."""

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, implementation: str
    ) -> Tensor:
        """Map queries, keys and values, each `(B, heads, T, D)`, to the attention output `(B × T, heads, D)`.

        `implementation` is the `attn_implementation` that the model was loaded with.
        """


@contextmanager
def route_attention(model: Any) -> Iterator[None]:
    """Within the block, have the model's attention computed by the `trl_ext_layout` that each call passes.

    With gradient checkpointing the block must also cover the backward pass, which runs the layers again.
    """
    if _attention_implementation(model) == _ROUTED_ATTENTION:
        yield
        return
    with _replace_attention(model, _ROUTED_ATTENTION, partial(_attend_with_layout, _attention_implementation(model))):
        yield


def _attend_with_layout(
    implementation: str,
    layer: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    trl_ext_layout: AttentionLayout,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Delegate one layer's attention to the layout. `route_attention` registers this function with transformers.

    Raises:
        NotImplementedError: If the layer asks for something that the layout does not support.
    """
    layout, options = trl_ext_layout, _read_attention_options(**keywords)
    if mask is not None or keywords.get("position_bias") is not None:
        raise NotImplementedError("the model's attention has a mask or a bias of its own")
    query, key = query.to(value.dtype), key.to(value.dtype)
    output = layout.attend(layer, query, key, value, options, implementation)
    return torch.unflatten(output, 0, (len(query), -1)), None


@contextmanager
def _replace_attention(model: Any, name: str, function: Callable[..., tuple[Tensor, None]]) -> Iterator[None]:
    """Within the block, make the language model's layers call `function`. A vision tower keeps its own attention."""
    AttentionInterface.register(name, function)
    with ExitStack() as stack:
        for config in (model.config, model.config.get_text_config()):
            stack.enter_context(patch_attributes(config, _attn_implementation_internal=name))
        yield


def _attention_implementation(model: Any) -> str:
    """Return the language model's current `attn_implementation`."""
    return str(model.config.get_text_config()._attn_implementation)


def _read_attention_options(scaling: float | None = None, dropout: float = 0.0, **keywords: Any) -> AttentionOptions:
    """Build the options from the keywords that a layer passes to transformers' attention functions."""
    return AttentionOptions(
        scaling, dropout, keywords.get("sliding_window"), keywords.get("softcap"), keywords.get("s_aux")
    )


@torch.no_grad()
def find_packing_problem(
    model: Any, unwrapped_model: Any, ids: Tensor, length: int, tolerance: float | None
) -> str | None:
    """Return the reason that rollouts cannot be packed for this model, or None if they can.

    Packing assumes that attention has a known form, and that all other layers treat each token independently. To check
    this, the model runs on repeated copies of `ids`, all with the same position ids, while each token attends only to
    itself. Every layer must then produce the same states for the last copy as for the first.

    Comparing a packed pass with a padded pass could miss a small error in half precision, because the two round
    differently. The copies here go through the same operations and round alike, so this check stays sensitive.

    A problem does not interrupt the forward pass, because sharded weights cannot be trusted after a broken pass. With
    sharded weights, every rank must call this.

    Args:
        model: The model to call, with any distributed wrapper.
        unwrapped_model: The same model without wrappers.
        ids: A few token ids, `(T,)`.
        length: About how many tokens to run in total. There are at least two copies.
        tolerance: The largest relative difference allowed between the first and the last copy. None checks only the
            form of the attention, for a hybrid model that is never packed.
    """
    copies = max(length // len(ids), 2)
    tokens = ids.repeat(1, copies)
    probe = _AttentionProbe(len(ids), tolerance, _attention_implementation(unwrapped_model))
    AttentionMaskInterface.register(_PROBE_ATTENTION, _describe_mask)
    with _replace_attention(unwrapped_model, _PROBE_ATTENTION, probe.attend):
        model(
            input_ids=tokens,
            position_ids=torch.arange(len(ids), device=ids.device).repeat(1, copies),
            attention_mask=torch.ones_like(tokens),  # without it, transformers would mask each copy from the others
            use_cache=False,
            logits_to_keep=1,
            trl_ext_layout=probe,
        )
    if not probe.problems:
        return "the model does not use transformers' attention interface"
    return next(filter(None, probe.problems), None)


def _describe_mask(
    mask_function: Any,
    kv_length: int,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Tensor:
    """Stand in for transformers' mask builder, and return a one-element tensor that says which mask was requested.

    The element is `_CAUSAL`, `_UNKNOWN` or the size of a sliding window. This reveals a window whatever its size, and
    whatever the config calls it. transformers sets `use_vmap` when a model adds a mask function of its own.
    """
    code = _UNKNOWN
    if not use_vmap:
        zero = torch.zeros(1, 1, dtype=torch.int64, device=device)
        queries = torch.tensor([[0], [kv_length // 2], [kv_length - 1]], device=device)
        keys = torch.arange(kv_length, device=device)[None]
        expected = (keys <= queries) & (queries - keys < (local_size or kv_length))
        if (mask_function(zero, zero, queries, keys) == expected).all():
            code = local_size or _CAUSAL
    return torch.full((1, 1, 1, 1), code, device=device)


class _AttentionProbe:
    """An attention function in which each token attends only to itself. It records a problem, or None, per layer."""

    def __init__(self, copy_length: int, tolerance: float | None, implementation: str) -> None:
        self._copy_length, self._tolerance, self._implementation = copy_length, tolerance, implementation
        self.problems: list[str | None] = []

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **keywords: Any
    ) -> tuple[Tensor, None]:
        """Check one layer's inputs, and return its values as the attention output."""
        self.problems.append(self._check_options(mask, keywords) or self._check_states(query, key, value))
        return value.transpose(1, 2).repeat_interleave(query.shape[1] // value.shape[1], dim=2), None

    def _check_options(self, mask: Tensor | None, keywords: dict[str, Any]) -> str | None:
        """Return what is unsupported about the layer's mask or options, or None."""
        options = _read_attention_options(**keywords)
        if keywords.get("trl_ext_layout") is not self:
            return "the model does not pass keyword arguments on to its attention"
        if keywords.get("position_bias") is not None:
            return "the model's attention has a bias"
        is_described = mask is not None and mask.shape == (1, 1, 1, 1) and mask.dtype == torch.int64
        if mask is None or not is_described or mask.item() != (options.window or _CAUSAL):
            return "the model's mask is neither causal nor the sliding window that its attention layer declares"
        if options.changes_softmax and self._implementation != "eager" and "flash" not in self._implementation:
            return f"the model's attention has a soft cap or sinks, which are not followed under {self._implementation}"
        return None

    def _check_states(self, *all_states: Tensor) -> str | None:
        """Return a problem if the queries, keys or values of the last copy differ from those of the first, or None."""
        if self._tolerance is None:
            return None
        for states in all_states:
            first, last = states[:, :, : self._copy_length].float(), states[:, :, -self._copy_length :].float()
            if not (last - first).norm() <= self._tolerance * first.norm():
                return "outside attention, a token depends on its place or on its neighbours"
        return None
