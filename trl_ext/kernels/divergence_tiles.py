"""The building blocks of `divergence`: how the work is tiled, and the torch implementation of its elementwise steps.

Two models are compared. `own` is the model being trained, with the distribution p, and `other` is the model that it is
compared with, with the distribution q.

A divergence is Σ f(p[v], q[v]) over the vocabulary. With u = p · ∂f/∂p, its gradient with respect to the logit z[v] is
u[v] − p[v] · Σ u. Adding a multiple of p to u does not change that gradient, and the multiple is chosen so that u is 0
where the models agree. With m = (1 − mix) p + mix · q:

    mix       f                                   u                       u of a capped entry
    0         q log(q / p)                        p − q                   p
    1         p log(p / q)                        f                       −p
    between   m log(p / m) − mix · q log(p / q)   (1 − mix) p log(p / m)  0

A "term" is that gradient for one token and one vocabulary entry, times the slope of the head's soft cap. To save
memory, the terms are written over the outputs of `own`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.head import LOWEST_EXPONENT, LogitTransform, linear, split_range, sum_dtype

CHUNK_BYTES = 150 * 2**20
"""The memory for both heads' outputs on one chunk of tokens. With 151,936 entries in bf16, a chunk has 256 tokens."""
GPU_CHUNK_GROWTH = 512, 4
"""On a GPU a chunk gets `CHUNK_BYTES` for every 512 tokens of the call, up to 4 times. TRL's tiles take more.

Each chunk reads both weights, and with 256 tokens that takes a GPU as long as the products do. Products in float32 are
much slower, so their chunks do not grow.
"""
TILES = {"cpu": (2048, 4096), "other": (4096, 16384)}
"""The maximum number of tokens and of vocabulary entries in a tile."""
TILE_WEIGHTS = {"cpu": 2**23, "other": 2**26}
"""The maximum number of a weight's elements to copy at once. A head with a large hidden size gets narrower tiles."""
BLOCK_ENTRIES = {"cpu": 2**18, "other": 2**22}
"""How many outputs the torch steps upcast at once, but at least one row. On a CPU this many fit in the cache."""
LOWEST_LOGIT = -1e30
"""Used in place of −∞, which would make 0 · log 0 a NaN."""
_FEW_TOKENS = 256
_GROUP_ENTRIES = 32


class HeadInputs(NamedTuple):
    """One model's hidden states at N positions, and the head that turns them into logits.

    If two heads have different vocabulary sizes, they are compared on the rows that both have.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform


class HeadOutputs(NamedTuple):
    """A head's raw outputs for some tokens, on all or part of the vocabulary."""

    values: Tensor
    """The outputs before `transform`. They are contiguous, and have the dtype of the hidden states."""
    transform: LogitTransform
    normaliser: Tensor
    """`(n, 2)`: the highest logit z, and log Σ exp(z − highest), both over the whole vocabulary."""

    def rows(self, tokens: slice) -> "HeadOutputs":
        """Return a view of these tokens' outputs."""
        return HeadOutputs(self.values[tokens], self.transform, self.normaliser[tokens])


class DivergenceFormula(NamedTuple):
    """The `mix` and `cap` of a `trl_ext.Divergence`, which documents them."""

    mix: float
    cap: float | None


class ComparisonPlan:
    """The chunks and tiles in which two heads are compared, and the normalisers of their softmaxes."""

    def __init__(self, own: HeadInputs, other: HeadInputs) -> None:
        self.size = min(len(own.weight), len(other.weight))
        """The size of the vocabulary that both heads have."""
        token_bytes = self.size * (own.hidden.element_size() + other.hidden.element_size())
        device = "cpu" if own.hidden.is_cpu else "other"
        grows = device != "cpu" and own.hidden.dtype.itemsize == 2
        growth = min(max(len(own.hidden) / GPU_CHUNK_GROWTH[0], 1), GPU_CHUNK_GROWTH[1]) if grows else 1
        self.chunk_tokens = _round_down(int(CHUNK_BYTES * growth) // token_bytes)
        self.tile_tokens, tile_entries = TILES[device]
        self.tile_weights = TILE_WEIGHTS[device]
        widest = max(own.hidden.shape[1], other.hidden.shape[1])
        self.tiles = split_range(self.size, min(tile_entries, _round_down(self.tile_weights // widest)))
        self.normalisers = own.hidden.new_empty((2, len(own.hidden), 2), dtype=sum_dtype(own.hidden))
        """`HeadOutputs.normaliser` for `own` and for `other`. The sweep fills them in."""

    def product_slices(self, head: HeadInputs) -> list[slice]:
        """Return the slices of the vocabulary that each get one matrix product with a chunk of tokens.

        A GPU takes the whole vocabulary at once, unless the weight must be cast to another dtype.
        """
        if head.hidden.is_cpu or head.weight.dtype != head.hidden.dtype:
            return self.tiles
        return [slice(0, self.size)]


def _round_down(count: int) -> int:
    """Round down to a multiple of 32, at which products are fastest. A count below 32 is kept, but is at least 1."""
    return count - count % 32 or max(count, 1)


def project(head: HeadInputs, tokens: slice, entries: slice, out: Tensor | None = None) -> Tensor:
    """Return the head's raw outputs for these tokens and these entries of the vocabulary."""
    hidden = head.hidden[tokens]
    bias = None if head.bias is None else head.bias[entries].to(hidden.dtype)
    return linear(hidden, head.weight[entries].to(hidden.dtype), bias, out)


def project_into(out: Tensor, head: HeadInputs, tokens: slice, entries: slice) -> None:
    """Write the result of `project` into `out`.

    With few tokens, a CPU is a fifth faster if it computes the product in column-major order and then copies it.
    """
    if out.is_cpu and len(out) <= _FEW_TOKENS:
        out.copy_(project(head, tokens, entries, out=out.new_empty(out.shape[::-1]).T))
    else:
        project(head, tokens, entries, out=out)


def find_top_k(values: Tensor, k: int) -> Tensor:
    """Return the columns of each row's k largest values, largest first.

    `topk` is slow on a whole vocabulary, so the columns are dealt into groups. The k largest values all lie in the k
    groups that have the largest maxima, or in the few columns that are left over.
    """
    width, groups = values.shape[1], values.shape[1] // _GROUP_ENTRIES
    if groups < 2 * k:
        return values.topk(k, dim=1).indices
    dealt = groups * _GROUP_ENTRIES
    maxima = values[:, :dealt].view(len(values), _GROUP_ENTRIES, groups).amax(dim=1)
    best = maxima.topk(k, dim=1, sorted=False).indices
    columns = (best[:, :, None] + torch.arange(0, dealt, groups, device=values.device)).flatten(1)
    if dealt < width:
        columns = torch.cat([columns, torch.arange(dealt, width, device=values.device).expand(len(values), -1)], dim=1)
    return columns.gather(1, values.gather(1, columns).topk(k, dim=1).indices)


def overwrite_entries(tile: Tensor, start: int, ids: Tensor, values: Tensor) -> None:
    """In each row of a tile whose first entry is `start`, write `values` at the entries `ids` that lie in the tile.

    Filtering the other entries out would be a host sync. They are redirected to column 0 instead, with the value that
    column 0 should get anyway. `scatter_` is avoided, because on a CPU it makes a float32 copy of a half-precision
    tile.
    """
    columns = ids - start
    is_first, is_inside = columns == 0, (columns >= 0) & (columns < tile.shape[1])
    first = torch.where(is_first.any(dim=1, keepdim=True), (values * is_first).sum(dim=1, keepdim=True), tile[:, :1])
    rows = torch.arange(len(tile), device=tile.device)[:, None]
    tile[rows, columns * is_inside] = torch.where(is_inside, values, first).to(tile.dtype)


class ComparisonSteps(NamedTuple):
    """The elementwise steps of a comparison, in torch or in Triton. The functions of the same names describe them."""

    normalise: Callable[[HeadOutputs], None]
    write_probabilities: Callable[[HeadOutputs], None]
    sum_divergence: Callable[[HeadOutputs, HeadOutputs, DivergenceFormula, bool], Tensor]
    write_terms: Callable[[HeadOutputs, HeadOutputs, DivergenceFormula, Tensor], None]
    overwrite_entries: Callable[[Tensor, int, Tensor, Tensor], None]


class _Softmax(NamedTuple):
    """A softmax over some rows, and the soft cap's slope at each entry if there is a cap."""

    logps: Tensor
    probabilities: Tensor
    """The smallest probabilities are exactly 0, because they may be multiplied by a huge log-ratio."""
    slope: Tensor | None


def normalise(outputs: HeadOutputs) -> None:
    """Fill in `outputs.normaliser`. The outputs must cover the whole vocabulary."""
    for block in map(outputs.rows, _split_rows(outputs)):
        _compute_exponentials(_compute_logits(block)[0], block.normaliser, fill_normaliser=True)


def write_probabilities(outputs: HeadOutputs) -> None:
    """Overwrite the outputs with p times the soft cap's slope. The normaliser must be filled in."""
    for block in map(outputs.rows, _split_rows(outputs)):
        logits, slope = _compute_logits(block)
        exponentials = _compute_exponentials(logits, block.normaliser, fill_normaliser=False)
        _store_terms(block, exponentials.mul_(block.normaliser[:, 1:].neg().exp()), slope)


def sum_divergence(own: HeadOutputs, other: HeadOutputs, formula: DivergenceFormula, with_terms: bool) -> Tensor:
    """Return `(n, 2)`: each token's divergence Σ f, and Σ u.

    The outputs must cover the whole vocabulary, and both normalisers are filled in. With `with_terms`, the terms are
    written over the outputs of `own`. Without it, Σ u is not needed and may be left at 0.
    """
    sums = torch.zeros_like(own.normaliser)
    for rows in _split_rows(own):
        own_softmax = _compute_softmax(own.rows(rows), fill_normaliser=True)
        f, u = _compute_f_and_u(own_softmax, _compute_softmax(other.rows(rows), fill_normaliser=True), formula)
        sums[rows, 0] = f.sum(dim=1)
        if with_terms:
            sums[rows, 1] = u.sum(dim=1)
            _store_terms(
                own.rows(rows), u.addcmul_(own_softmax.probabilities, sums[rows, 1:], value=-1), own_softmax.slope
            )
        del own_softmax, f, u  # free them before the next block allocates its own
    return sums


def write_terms(own: HeadOutputs, other: HeadOutputs, formula: DivergenceFormula, sums: Tensor) -> None:
    """Overwrite the outputs of `own` with their terms, on any part of the vocabulary.

    `sums` is what `sum_divergence` returned for the whole vocabulary.
    """
    for rows in _split_rows(own):
        own_softmax = _compute_softmax(own.rows(rows), fill_normaliser=False)
        u = _compute_f_and_u(own_softmax, _compute_softmax(other.rows(rows), fill_normaliser=False), formula)[1]
        _store_terms(own.rows(rows), u.addcmul_(own_softmax.probabilities, sums[rows, 1:], value=-1), own_softmax.slope)


TORCH_STEPS = ComparisonSteps(normalise, write_probabilities, sum_divergence, write_terms, overwrite_entries)


def compute_logps(outputs: HeadOutputs) -> tuple[Tensor, Tensor | None]:
    """Return the log-probs of some outputs of each row, and the soft cap's slope at each, or None without a cap."""
    logps, _, slope = _compute_softmax(outputs, fill_normaliser=False)
    return logps, slope


def _compute_f_and_u(own: _Softmax, other: _Softmax, formula: DivergenceFormula) -> tuple[Tensor, Tensor]:
    """Return f and u for each entry, as the module's docstring defines them.

    This works in place. Afterwards only the probabilities and the slope of `own` are still valid.
    """
    (logp, p, _), (logq, q, _), (mix, cap) = own, other, formula
    if mix == 0:
        f = logq.sub_(logp).mul_(q)
        u, capped_u = torch.sub(p, q, out=q), p
    elif mix == 1:
        f = u = logp.sub_(logq).mul_(p)
        capped_u = torch.neg(p, out=q)
    else:
        log_ratio = logp.clamp_(min=LOWEST_EXPONENT).sub_(logq.clamp_(min=LOWEST_EXPONENT))
        floor = math.exp(LOWEST_EXPONENT)  # so that m is never 0
        m = torch.lerp(p.clamp_(min=floor), q.clamp_(min=floor), mix)
        log_p_over_m = torch.div(p, m, out=logq).log_()
        f = m.mul_(log_p_over_m).addcmul_(q, log_ratio, value=-mix)
        u, capped_u = log_p_over_m.mul_(p).mul_(1 - mix), p.new_zeros(())
    if cap is not None:
        is_capped = torch.gt(f, cap, out=torch.empty_like(f))  # on a CPU, booleans are four times slower
        u = torch.lerp(u, capped_u, is_capped, out=is_capped)
        f.clamp_(max=cap)
    return f, u


def _compute_softmax(outputs: HeadOutputs, fill_normaliser: bool) -> _Softmax:
    """Return the softmax of the outputs. With `fill_normaliser`, compute the normaliser first, from whole rows."""
    logits, slope = _compute_logits(outputs)
    exponentials, log_total = (
        _compute_exponentials(logits, outputs.normaliser, fill_normaliser),
        outputs.normaliser[:, 1:],
    )
    return _Softmax(logits.sub_(log_total).clamp_(min=LOWEST_LOGIT), exponentials.mul_(log_total.neg().exp()), slope)


def _compute_exponentials(logits: Tensor, normaliser: Tensor, fill_normaliser: bool) -> Tensor:
    """Return exp(z − highest), and turn `logits` into z − highest in place.

    With `fill_normaliser`, the normaliser is computed from these rows, which must cover the whole vocabulary.
    """
    if fill_normaliser:
        normaliser[:, 0] = logits.amax(dim=1)
    exponents = torch.threshold(logits.sub_(normaliser[:, :1]), LOWEST_EXPONENT, -math.inf)
    exponentials = exponents.mul_(math.log2(math.e)).exp2_()  # on some CPUs, `exp` takes twice as long
    if fill_normaliser:
        normaliser[:, 1] = exponentials.sum(dim=1).log()
    return exponentials


def _compute_logits(outputs: HeadOutputs) -> tuple[Tensor, Tensor | None]:
    """Return a copy of the outputs as logits, in the normaliser's dtype, and the soft cap's slope or None."""
    logits, (scale, cap) = outputs.values.to(outputs.normaliser.dtype, copy=True), outputs.transform
    if cap is None:
        return (logits if scale == 1 else logits.mul_(scale)), None
    slope = logits.div_(cap).tanh_().square().neg_().add_(1)
    return logits.mul_(cap * scale), slope


def _store_terms(outputs: HeadOutputs, terms: Tensor, slope: Tensor | None) -> None:
    """Overwrite the outputs with `terms`, multiplied by the soft cap's slope if there is one."""
    outputs.values.copy_(terms if slope is None else terms.mul_(slope))


def _split_rows(outputs: HeadOutputs) -> list[slice]:
    """Divide the rows into blocks of about `BLOCK_ENTRIES` outputs."""
    tokens, width = outputs.values.shape
    return split_range(tokens, max(BLOCK_ENTRIES["cpu" if outputs.values.is_cpu else "other"] // width, 1))
