"""Two models' heads at the same positions, and the pieces in which their outputs are made."""

from typing import NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.head_tiles import LogitTransform, sum_dtype

CHUNK_BYTES = 150 * 2**20
"""For both heads' outputs over the whole vocabulary. With 151,936 entries in bf16, a chunk has 256 tokens."""
TILES = {"cpu": (2048, 4096), "other": (2048, 8192)}
"""The most tokens and vocabulary entries in a tile."""
TILE_WEIGHTS = 2**23
"""The most numbers of a weight that are copied at a time. It makes the tiles of a wide head narrower."""
_FEW_TOKENS = 256


class HeadInputs(NamedTuple):
    """One model at N positions. Where two heads differ in rows, the vocabulary is the rows that both have."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    curve: LogitTransform


class Outputs(NamedTuple):
    """What a head gives for some tokens, on all or part of the vocabulary."""

    values: Tensor
    """Before the curve. Contiguous, and in the dtype of the hidden states."""
    curve: LogitTransform
    normaliser: Tensor
    """`(n, 2)`: over the whole vocabulary, the highest logit z, and log Σ exp(z − highest)."""

    def rows(self, tokens: slice) -> "Outputs":
        return Outputs(self.values[tokens], self.curve, self.normaliser[tokens])


class Pair:
    """How two sides are cut, and their normalisers."""

    def __init__(self, own: HeadInputs, other: HeadInputs) -> None:
        self.size = min(len(own.weight), len(other.weight))
        """Of the vocabulary."""
        token_bytes = self.size * (own.hidden.element_size() + other.hidden.element_size())
        self.chunk_tokens = _rounded(CHUNK_BYTES // token_bytes)
        self.tile_tokens, tile_entries = TILES["cpu" if own.hidden.is_cpu else "other"]
        widest = max(own.hidden.shape[1], other.hidden.shape[1])
        self.tiles = parts(self.size, min(tile_entries, _rounded(TILE_WEIGHTS // widest)))
        self.normalisers = own.hidden.new_empty((2, len(own.hidden), 2), dtype=sum_dtype(own.hidden))
        """Those of `own` and of `other`, which the sweep fills in."""

    def products(self, side: HeadInputs) -> list[slice]:
        """The entries of each product with a chunk. A GPU takes them all at once, unless the weight must be cast."""
        if side.hidden.is_cpu or side.weight.dtype != side.hidden.dtype:
            return self.tiles
        return [slice(0, self.size)]


def parts(count: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, count)) for start in range(0, count, most)]


def project(side: HeadInputs, tokens: slice, entries: slice, out: Tensor | None = None) -> Tensor:
    """The head's output for these tokens and entries of the vocabulary."""
    hidden = side.hidden[tokens]
    weight = side.weight[entries].to(hidden.dtype).T
    if side.bias is None:
        return torch.mm(hidden, weight, out=out)
    return torch.addmm(side.bias[entries].to(hidden.dtype), hidden, weight, out=out)


def project_into(out: Tensor, side: HeadInputs, tokens: slice, entries: slice) -> None:
    """With few tokens, a CPU is a fifth faster if it writes the product column by column, and then copies it."""
    if out.is_cpu and len(out) <= _FEW_TOKENS:
        out.copy_(project(side, tokens, entries, out=out.new_empty(out.shape[::-1]).T))
    else:
        project(side, tokens, entries, out=out)


def overwrite(tile: Tensor, columns: Tensor, values: Tensor) -> None:
    """In each row, put the `values` in their `columns`, where the tile has those.

    Leaving the others out would wait for the device, so they write to column 0 what it is to hold anyway. `scatter_`
    is avoided, since on a CPU it makes a float32 copy of a half-precision tile.
    """
    is_first, is_inside = columns == 0, (columns >= 0) & (columns < tile.shape[1])
    first = torch.where(is_first.any(dim=1, keepdim=True), (values * is_first).sum(dim=1, keepdim=True), tile[:, :1])
    rows = torch.arange(len(tile), device=tile.device)[:, None]
    tile[rows, columns * is_inside] = torch.where(is_inside, values, first).to(tile.dtype)


def _rounded(count: int) -> int:
    """Down to a multiple of 32, at which products are fastest, but to no less than 1."""
    return count - count % 32 or max(count, 1)
