"""The shared prompt: rows as one sequence in which whatever they begin with in common appears once.

All of a transformer but its attention treats tokens one by one, so it can run on that sequence as it is. Attention
alone spreads the tokens back into rows, where a plain causal kernel applies and no mask is needed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from trl_ext.episodes import Episode, ImageKey, Span
from trl_ext.types import Rollout

IGNORED = -100
"""The label of a position that is not scored."""


class Row(NamedTuple):
    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]
    left_pad: int = 0
    """Padding in front of the prompt, which shifts the positions that the model sees.

    Even a model with rotary positions may tell: Ministral 3 scales each query by its position.
    """
    images: tuple[ImageKey, ...] = ()
    """Those in the prompt, and then those in the completion."""
    turns: tuple[tuple[Span, tuple[int, ...]], ...] = ()
    """If each turn was sampled under a prompt of its own: its span in the completion, and that prompt."""

    @classmethod
    def of(cls, rollout: Rollout, left_pad: int = 0) -> "Row":
        episode = rollout.episode or Episode(spans=())
        turns = tuple(zip(episode.spans, episode.prompts, strict=True)) if episode.prompts else ()
        return cls(rollout.prompt_ids, rollout.completion_ids, left_pad, rollout.images + episode.images, turns)


class Layout(Protocol):
    """Stands in for a model's attention. The model passes it down as the keyword `trl_ext_layout`."""

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        """From `(1, heads, N, D)` each, to `(N, heads, D)`."""


@dataclass(frozen=True)
class Packing:
    """N positions, each of which reads one token and predicts the next, and the B rows of length L that share them."""

    ids: Tensor
    positions: Tensor
    labels: Tensor
    """`(1, N)`, as are `ids` and `positions`: the next token, where that belongs to a completion."""
    spread: Tensor
    """`(B, L)`: the position behind each entry of each row. The padding, on the right, points at position 0."""
    home: Tensor
    """`(N,)`: one place in the flattened rows for each position."""

    def rows(self, states: Tensor) -> Tensor:
        """From `(1, heads, N, D)` to `(B, heads, L, D)`."""
        spread = states[0].transpose(0, 1).index_select(0, self.spread.flatten())
        return spread.unflatten(0, tuple(self.spread.shape)).transpose(1, 2)  # type: ignore[no-any-return,no-untyped-call]

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        query, key, value = self.rows(query), self.rows(key), self.rows(value)
        if not query.is_cpu and query.dtype == torch.float32:  # a GPU's lean fp32 kernel lacks grouped heads
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.home)


def pack(rows: Sequence[Row], device: torch.device, multiple: int = 1) -> Packing:
    """Two rows share a position if they agree up to and including the token that it predicts. L is a `multiple`."""
    sequences = [row.prompt_ids + row.completion_ids for row in rows]
    length = max(map(len, sequences)) - 1
    length += -length % multiple
    tokens = np.full((len(rows), length + 1), -1)
    spread, scored = np.zeros((len(rows), length), dtype=np.int64), np.zeros((len(rows), length), dtype=bool)
    homes, count, previous = [], 0, None
    for i in sorted(range(len(rows)), key=lambda i: (rows[i].left_pad, sequences[i])):  # neighbours share the most
        size, shared = len(sequences[i]) - 1, 0
        tokens[i, : size + 1] = sequences[i]
        if previous is not None and rows[previous].left_pad == rows[i].left_pad:
            differs = np.append(tokens[i, : size + 1] != tokens[previous, : size + 1], True)
            shared = max(int(differs.argmax()) - 1, 0)
            spread[i, :shared] = spread[previous, :shared]
        spread[i, shared:size] = np.arange(count, count + size - shared)
        scored[i, len(rows[i].prompt_ids) - 1 : size] = True
        homes.append(i * length + np.arange(shared, size))
        count, previous = count + size - shared, i
    home = np.concatenate(homes)
    row, column = np.divmod(home, length)
    labels = np.full(count, IGNORED)
    labels[spread[scored]] = tokens[:, 1:][scored]
    positions = column + np.array([row.left_pad for row in rows])[row]
    arrays = tokens[row, column][None], positions[None], labels[None], spread, home
    return Packing(*(torch.from_numpy(array).long().to(device) for array in arrays))


@contextmanager
def own_attention(model: Any, name: str = "trl_ext") -> Iterator[None]:
    """Route the model's attention to the layout of each call. With checkpointing, this must span the backward pass."""
    AttentionInterface.register(name, _attention)
    config, before = model.config, model.config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before


def _attention(
    layer: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    trl_ext_layout: Layout,
    scaling: float | None = None,
    dropout: float = 0.0,
    **more: Any,
) -> tuple[Tensor, None]:
    extras = {"mask": mask} | {name: more.get(name) for name in ("sliding_window", "softcap", "s_aux", "position_bias")}
    if used := [name for name, extra in extras.items() if extra is not None]:
        raise NotImplementedError(f"the model's attention uses {used[0]}")
    return trl_ext_layout.attend(layer, query.to(value.dtype), key.to(value.dtype), value, scaling, dropout)[None], None
