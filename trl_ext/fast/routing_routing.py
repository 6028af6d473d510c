"""Routes a model's attention to the layout that each call of the model brings."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface

from trl_ext.fast.attention_segments import AttentionOptions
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
