"""A language-model head, cut into tiles of logits that are made and used up one at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

TILES = {"cpu": (1024, 1024), "other": (4096, 16384)}
"""Tokens and vocabulary entries in a tile. On a GPU, two tiles are as large as TRL's one."""
LOWEST_EXPONENT = -60.0
"""Smaller terms vanish in float32, and would become subnormal numbers, on which a CPU is very slow."""


class LogitTransform(NamedTuple):
    """From a head's output a to the logit z that the softmax takes: z = scale · cap · tanh(a / cap), or scale · a."""

    scale: float
    cap: float | None = None

    def slope(self, logits: Tensor) -> Tensor | float:
        """dz/da over `scale`, at these values of z."""
        return 1.0 if self.cap is None else 1 - (logits / (self.scale * self.cap)).square()


class RunningSoftmax(NamedTuple):
    """A softmax in progress. Each is `(N,)`, and the sums are of e = exp(z − peak)."""

    peak: Tensor
    others: Tensor
    """Σ e, over all but the target."""
    moment: Tensor
    """Σ e · (z − peak), over all but the target."""
    target: Tensor
    """The target's z, once it has been seen."""

    @property
    def total(self) -> Tensor:
        """Σ e, once the target has been seen."""
        return self.others + (self.target - self.peak).exp()


Fold = Callable[[Tensor, Tensor, RunningSoftmax, LogitTransform], tuple[Tensor, Tensor, RunningSoftmax]]
"""(the head's output on a tile, the targets' columns in it, state, curve) -> (terms, decay of old sums, state).

A term is e times the curve's slope, and 0 at the target. The output may be overwritten."""


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    curve: LogitTransform
    fold: Fold

    def tiles(self) -> list[slice]:
        """The vocabulary, in parts."""
        columns = tile_shape(self.weight)[1]
        return [slice(start, start + columns) for start in range(0, len(self.weight), columns)]

    def fold_tile(
        self, hidden: Tensor, targets: Tensor, tile: slice, weight: Tensor, state: RunningSoftmax
    ) -> tuple[Tensor, Tensor, RunningSoftmax]:
        """What `Fold` gives, with the terms in the dtype of `hidden`. `weight` is the tile's rows, in that dtype."""
        bias = None if self.bias is None else self.bias[tile].to(hidden.dtype)
        output = torch.nn.functional.linear(hidden, weight, bias)
        terms, decay, state = self.fold(output, targets - tile.start, state, self.curve)
        return terms.to(hidden.dtype), decay, state


def tile_shape(like: Tensor) -> tuple[int, int]:
    return TILES["cpu" if like.is_cpu else "other"]


def sum_dtype(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:  # a GPU can keep a half-precision product unrounded
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b
