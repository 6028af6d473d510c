"""What an attention kernel is given: runs of queries, each with its own keys, and the form of the layer's attention."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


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
