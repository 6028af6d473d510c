"""Checks of what the fast paths assume about a model. Each raises NotImplementedError if the model differs.

A trial compares two ways of computing, whose rounding differs, so in half precision it overlooks a small fault. These
checks compare numbers that took the same way, and stay sharp.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from trl_ext.fast.packing import own_attention

_NAME = "trl_ext_probe"


@torch.no_grad()
def check_tokens_are_independent(model: Any, ids: tuple[int, ...], length: int, tolerance: float) -> None:
    """Packing needs plain causal attention, and all other layers blind to a token's place in the packed sequence.

    The model reads copies of `ids`, each at the same positions, up to `length` tokens. Attention is left out, so
    every layer must make the same of the last copy as of the first.
    """
    copies = max(length // len(ids), 2)
    tokens = torch.tensor([ids * copies], device=model.device)
    AttentionMaskInterface.register(_NAME, _mask_unless_causal)
    with own_attention(model, _NAME):
        model(
            input_ids=tokens,
            position_ids=torch.arange(len(ids), device=model.device).repeat(1, copies),
            attention_mask=torch.ones_like(tokens),  # without it, transformers would mask each copy from the others
            use_cache=False,
            logits_to_keep=1,
            trl_ext_layout=_Copies(len(ids), tolerance),
        )


def _mask_unless_causal(mask_function: Any, device: torch.device, **_: Any) -> Tensor | None:
    """Our attention refuses any mask, so a window shows whatever its size and its name in the config."""
    return None if mask_function is causal_mask_function else torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)


class _Copies:
    """A `Layout` in which each token attends to itself alone."""

    def __init__(self, size: int, tolerance: float) -> None:
        self._size, self._tolerance = size, tolerance

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        for states in (query, key, value):
            first, last = states[:, :, : self._size].float(), states[:, :, -self._size :].float()
            if not (last - first).norm() <= self._tolerance * first.norm():
                raise NotImplementedError("outside attention, a token depends on its place or on its neighbours")
        return value[0].transpose(0, 1).repeat_interleave(query.shape[1] // value.shape[1], dim=1)
