"""Two models' heads at the same positions, and the pieces in which their outputs are made.

What a comparison does to the heads' outputs between the matrix products, and the torch path of it.

A divergence is Σ f(p[v], q[v]). With the share u = p · ∂f/∂p, its gradient for the logit z[v] is u[v] − p[v] · Σ u.
Adding a multiple of p to u changes nothing, and the multiple is chosen so that u is 0 where the models agree:

    mix       f                                   u                       u of a capped entry
    0         q log(q / p)                        p − q                   p
    1         p log(p / q)                        f                       −p
    between   m log(p / m) − mix · q log(p / q)   (1 − mix) p log(p / m)  0

A term is such a gradient, times the slope of the head's soft cap. Terms are written over the outputs of `own`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.head import LOWEST_EXPONENT, LogitTransform, sum_dtype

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


BLOCK_ENTRIES = {"cpu": 2**18, "other": 2**20}
"""The torch path widens so many outputs at a time, or one row. On a CPU they stay in the cache."""
LOWEST_LOGIT = -1e30
"""It stands for −∞, which would make 0 · log 0 a NaN."""


class DivergenceFormula(NamedTuple):
    """As in `models.Divergence`."""

    mix: float
    cap: float | None


class Steps(NamedTuple):
    """The part of a comparison that has a Triton twin. The functions below say what each does."""

    normalise: Callable[[Outputs], None]
    write_probabilities: Callable[[Outputs], None]
    add_up: Callable[[Outputs, Outputs, DivergenceFormula, bool], Tensor]
    write_terms: Callable[[Outputs, Outputs, DivergenceFormula, Tensor], None]


class _Softmax(NamedTuple):
    logps: Tensor
    probabilities: Tensor
    """The tiniest are exactly 0, since they may be multiplied by a huge log-ratio."""
    slope: Tensor | None


def normalise(outputs: Outputs) -> None:
    """Fill in the normaliser, from the outputs on the whole vocabulary."""
    for block in map(outputs.rows, _blocks(outputs)):
        _exponentials(_logits(block)[0], block.normaliser, normalises=True)


def write_probabilities(outputs: Outputs) -> None:
    """Overwrite the outputs with p, times the slope."""
    for block in map(outputs.rows, _blocks(outputs)):
        logits, slope = _logits(block)
        exponentials = _exponentials(logits, block.normaliser, normalises=False)
        _write(block, exponentials.mul_(block.normaliser[:, 1:].neg().exp()), slope)


def add_up(own: Outputs, other: Outputs, formula: DivergenceFormula, with_terms: bool) -> Tensor:
    """`(n, 2)`: the divergence, and `with_terms` also Σ u. It takes the whole vocabulary, and normalises both sides."""
    sums = torch.zeros_like(own.normaliser)
    for rows in _blocks(own):
        ours = _softmax(own.rows(rows), normalises=True)
        entries, shares = _entries(ours, _softmax(other.rows(rows), normalises=True), formula)
        sums[rows, 0] = entries.sum(dim=1)
        if with_terms:
            sums[rows, 1] = shares.sum(dim=1)
            _write(own.rows(rows), shares.addcmul_(ours.probabilities, sums[rows, 1:], value=-1), ours.slope)
        del ours, entries, shares  # before the next block's are made
    return sums


def write_terms(own: Outputs, other: Outputs, formula: DivergenceFormula, sums: Tensor) -> None:
    """The terms of any part of the vocabulary, given what `add_up` gave for the whole."""
    for rows in _blocks(own):
        ours = _softmax(own.rows(rows), normalises=False)
        shares = _entries(ours, _softmax(other.rows(rows), normalises=False), formula)[1]
        _write(own.rows(rows), shares.addcmul_(ours.probabilities, sums[rows, 1:], value=-1), ours.slope)


TORCH_STEPS = Steps(normalise, write_probabilities, add_up, write_terms)


def logps_at(outputs: Outputs, ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """The log-probs of some entries of each row, and the soft cap's slope at each if there is one."""
    logps, _, slope = _softmax(outputs._replace(values=outputs.values.gather(1, ids)), normalises=False)
    return logps, slope


def _entries(own: _Softmax, other: _Softmax, formula: DivergenceFormula) -> tuple[Tensor, Tensor]:
    """f and u of each entry. Both sides are used up, but for the probabilities and the slope of `own`."""
    (logp, p, _), (logq, q, _), (mix, cap) = own, other, formula
    if mix == 0:
        entries = logq.sub_(logp).mul_(q)
        shares, capped_shares = torch.sub(p, q, out=q), p
    elif mix == 1:
        entries = shares = logp.sub_(logq).mul_(p)
        capped_shares = torch.neg(p, out=q)
    else:
        log_ratio = logp.clamp_(min=LOWEST_EXPONENT).sub_(logq.clamp_(min=LOWEST_EXPONENT))
        floor = math.exp(LOWEST_EXPONENT)  # so that m is never 0
        m = torch.lerp(p.clamp_(min=floor), q.clamp_(min=floor), mix)
        log_p_over_m = torch.div(p, m, out=logq).log_()
        entries = m.mul_(log_p_over_m).addcmul_(q, log_ratio, value=-mix)
        shares, capped_shares = log_p_over_m.mul_(p).mul_(1 - mix), p.new_zeros(())
    if cap is not None:
        is_capped = torch.gt(entries, cap, out=torch.empty_like(entries))  # on a CPU, booleans are four times slower
        shares = torch.lerp(shares, capped_shares, is_capped, out=is_capped)
        entries.clamp_(max=cap)
    return entries, shares


def _softmax(outputs: Outputs, normalises: bool) -> _Softmax:
    logits, slope = _logits(outputs)
    exponentials, log_total = _exponentials(logits, outputs.normaliser, normalises), outputs.normaliser[:, 1:]
    return _Softmax(logits.sub_(log_total).clamp_(min=LOWEST_LOGIT), exponentials.mul_(log_total.neg().exp()), slope)


def _exponentials(logits: Tensor, normaliser: Tensor, normalises: bool) -> Tensor:
    """exp(z − highest), and the logits become z − highest. If it `normalises`, it fills that in from whole rows."""
    if normalises:
        normaliser[:, 0] = logits.amax(dim=1)
    exponents = torch.threshold(logits.sub_(normaliser[:, :1]), LOWEST_EXPONENT, -math.inf)
    exponentials = exponents.mul_(math.log2(math.e)).exp2_()  # on some CPUs, `exp` takes twice as long
    if normalises:
        normaliser[:, 1] = exponentials.sum(dim=1).log()
    return exponentials


def _logits(outputs: Outputs) -> tuple[Tensor, Tensor | None]:
    logits, (scale, cap) = outputs.values.to(outputs.normaliser.dtype, copy=True), outputs.curve
    if cap is None:
        return (logits if scale == 1 else logits.mul_(scale)), None
    slope = logits.div_(cap).tanh_().square().neg_().add_(1)
    return logits.mul_(cap * scale), slope


def _write(outputs: Outputs, terms: Tensor, slope: Tensor | None) -> None:
    outputs.values.copy_(terms if slope is None else terms.mul_(slope))


def _blocks(outputs: Outputs) -> list[slice]:
    tokens, width = outputs.values.shape
    return parts(tokens, max(BLOCK_ENTRIES["cpu" if outputs.values.is_cpu else "other"] // width, 1))
