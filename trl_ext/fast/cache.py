"""The keys and values of the rows that are being sampled, and attention over them."""

import torch
from torch import Tensor

from trl_ext.fast.attention.segments import Form
from trl_ext.fast.packing import Packing

_GROWTH = 128
"""Columns that are added at a time, so that a long limit costs no memory until it is used."""


class Cache:
    """A `Layout`: first for the packed prompts, and after each `advance` for one new token of every live row.

    Prompts fill the first columns, padded on the right, and new tokens follow the longest. The live rows are the first.
    """

    def __init__(self, prompts: Packing, owners: Tensor, lengths: Tensor, most_new: int) -> None:
        """`owners` holds each row's index among the packed prompts, and `lengths` the length of that prompt."""
        self._prompts, self._owners = prompts, owners
        self._layers: dict[object, list[Tensor]] = {}
        self._prompt_width = self._width = prompts.spread.shape[1]
        self._limit = self._width + most_new
        columns = torch.arange(self._limit, device=lengths.device)
        self._visible = ((columns < lengths[:, None]) | (columns >= self._width))[:, None, None]
        self._live = len(owners)

    def advance(self) -> None:
        self._width += 1

    def retire(self, finished: list[int]) -> list[int]:
        """Fill the finished rows' places with rows from the end. Returns, for each place, where its row was before."""
        live, done = self._live - len(finished), set(finished)
        holes = [place for place in finished if place < live]
        movers = [place for place in range(live, self._live) if place not in done]
        order = list(range(live))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        if holes:
            to, source = torch.tensor([holes, movers], device=self._visible.device)
            for stored in (self._visible, *(stored for pair in self._layers.values() for stored in pair)):
                stored[to] = stored[source]
        self._live = live
        return order

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        if self._width == self._prompt_width:
            self._layers[layer] = [self._prompts.rows(states)[self._owners] for states in (key, value)]
            return self._prompts.attend(layer, query, key, value, Form(scale, dropout), "sdpa")
        live, width, pair = self._live, self._width, self._layers[layer]
        for i, states in enumerate((key, value)):
            if pair[i].shape[2] < width:
                pair[i] = torch.nn.functional.pad(
                    pair[i][:live], (0, 0, 0, min(_GROWTH, self._limit - width + 1))
                ).contiguous()
            pair[i][:live, :, width - 1] = states[0].transpose(0, 1)
        # The query heads that share a key head stand where a sequence would, so the keys are read once.
        queries = query[0].transpose(0, 1).reshape(live, key.shape[1], -1, query.shape[3])
        keys, values = (stored[:live, :, :width] for stored in pair)
        visible = self._visible[:live, :, :, :width]
        output = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible, dropout, scale=scale)
        return output.flatten(1, 2)
