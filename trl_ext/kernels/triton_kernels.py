# mypy: disable-error-code="no-untyped-def,untyped-decorator"
"""The Triton programs, which `triton_ops` launches.

Offsets are 64-bit, and the arithmetic is float32. `head` and `divergence_tiles` define the "terms" that some of these
programs write.
"""

import triton
import triton.language as tl


@triton.jit
def _logits(outputs, columns, width, scale, cap):
    """Return a block of logits from the head's outputs, and the soft cap's slope at each. A cap of 0 means no cap."""
    z = tl.load(outputs + columns, mask=columns < width, other=0).to(tl.float32)
    slope = tl.full(z.shape, 1.0, tl.float32)
    if cap != 0:
        small = tl.exp(-2 * tl.abs(z / cap))
        tanh = tl.where(z / cap < 0, small - 1, 1 - small) / (1 + small)
        z, slope = cap * tanh, 1 - tanh * tanh
    return z * scale, slope


@triton.jit
def fold_kernel(TILE, COLUMNS, PEAK, OTHERS, MOMENT, TARGET, OUT, scale, cap, lowest, width, BLOCK: tl.constexpr):
    """For one token, add a tile of the head's outputs to its online softmax, and overwrite them with their terms.

    OUT has five rows: the four fields of the new state, and the decay. There is no race between warps, because the
    state is not updated in place, and every term depends on the peak, for which the whole row has already been read.
    """
    row = tl.program_id(0).to(tl.int64)
    outputs = TILE + row * width
    target = tl.load(COLUMNS + row)
    old_peak = tl.load(PEAK + row)
    peaks = tl.zeros((BLOCK,), tl.float32) + old_peak
    found = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z, _ = _logits(outputs, columns, width, scale, cap)
        peaks = tl.maximum(peaks, tl.where(columns < width, z, old_peak))
        found += tl.where(columns == target, z, 0.0)
    peak = tl.max(peaks)
    non_target_sum = tl.zeros((BLOCK,), tl.float32)
    moment = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z, slope = _logits(outputs, columns, width, scale, cap)
        z = tl.where(columns < width, tl.maximum(z - peak, lowest), lowest)
        terms = tl.where((columns < width) & (columns != target), tl.exp(z), 0.0)
        non_target_sum += terms
        moment += terms * z
        tl.store(outputs + columns, (terms * slope).to(TILE.dtype.element_ty), mask=columns < width)
    decay = tl.exp(old_peak - peak)
    old_others = tl.load(OTHERS + row)
    tokens = tl.num_programs(0)
    tl.store(OUT + row, peak)
    tl.store(OUT + tokens + row, decay * old_others + tl.sum(non_target_sum))
    tl.store(OUT + 2 * tokens + row, decay * (tl.load(MOMENT + row) + (old_peak - peak) * old_others) + tl.sum(moment))
    tl.store(OUT + 3 * tokens + row, tl.load(TARGET + row) + tl.sum(found))
    tl.store(OUT + 4 * tokens + row, decay)


@triton.jit
def _at_least(values, lowest):
    """Clamp the values from below. Unlike `tl.maximum`, this keeps a NaN."""
    return tl.where(values < lowest, lowest, values)


@triton.jit
def _logps(OUTPUTS, NORMALISER, scale, cap, row, columns, width):
    """Return a block of a row's log-probs, and the soft cap's slope at each.

    Log-probs are clamped to −1e30, which is also the value of the columns past the end of the row.
    """
    z, slope = _logits(OUTPUTS + row * width, columns, width, scale, cap)
    logps = z - tl.load(NORMALISER + 2 * row) - tl.load(NORMALISER + 2 * row + 1)
    return tl.where(columns < width, _at_least(logps, -1e30), -1e30), slope


@triton.jit
def totals_kernel(OUTPUTS, PEAKS, TOTALS, scale, cap, width, BLOCK: tl.constexpr):
    """For one block of a row, store its highest logit and Σ exp(z − highest)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    z, _ = _logits(OUTPUTS + row * width, columns, width, scale, cap)
    z = tl.where(columns < width, _at_least(z, -1e30), -1e30)
    peak = tl.max(z)
    offset = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(PEAKS + offset, peak)
    tl.store(TOTALS + offset, tl.sum(tl.exp(z - peak)))


@triton.jit
def probabilities_kernel(OUTPUTS, NORMALISER, scale, cap, width, BLOCK: tl.constexpr):
    """For one block of a row, overwrite the outputs with p times the soft cap's slope."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logps, slope = _logps(OUTPUTS, NORMALISER, scale, cap, row, columns, width)
    terms = tl.exp(logps) * slope
    tl.store(OUTPUTS + row * width + columns, terms.to(OUTPUTS.dtype.element_ty), mask=columns < width)


@triton.jit
def _compute_f_and_u(logp, logq, mix, one_minus_mix, cap, lowest):
    """Return f, u and p for each entry, as `divergence_tiles` defines them."""
    if mix == 0:
        p, q = tl.exp(logp), tl.exp(logq)
        f, u, capped_u = q * (logq - logp), p - q, p
    elif one_minus_mix == 0:
        p = tl.exp(logp)
        f = p * (logp - logq)
        u, capped_u = f, -p
    else:
        floored_logp, floored_logq = _at_least(logp, lowest), _at_least(logq, lowest)
        p, q = tl.exp(floored_logp), tl.exp(floored_logq)
        m = one_minus_mix * p + mix * q
        log_p_over_m = tl.where(p == q, 0.0, tl.log(p / m))
        f = m * log_p_over_m - mix * q * (floored_logp - floored_logq)
        u, capped_u = one_minus_mix * p * log_p_over_m, tl.zeros_like(p)
    return tl.where(f > cap, cap, f), tl.where(f > cap, capped_u, u), p


@triton.jit
def divergence_kernel(
    OWN, OWN_NORMALISER, own_scale, own_cap, OTHER, OTHER_NORMALISER, other_scale, other_cap,
    mix, one_minus_mix, cap, lowest, SUMS, width, BLOCK: tl.constexpr,
):  # fmt: skip
    """For one block of a row, store Σ f and Σ u."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logp, _ = _logps(OWN, OWN_NORMALISER, own_scale, own_cap, row, columns, width)
    logq, _ = _logps(OTHER, OTHER_NORMALISER, other_scale, other_cap, row, columns, width)
    f, u, _ = _compute_f_and_u(logp, logq, mix, one_minus_mix, cap, lowest)
    offset = SUMS + 2 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(offset, tl.sum(tl.where(columns < width, f, 0.0)))
    tl.store(offset + 1, tl.sum(tl.where(columns < width, u, 0.0)))


@triton.jit
def terms_kernel(
    OWN, OWN_NORMALISER, own_scale, own_cap, OTHER, OTHER_NORMALISER, other_scale, other_cap,
    mix, one_minus_mix, cap, lowest, SUMS, width, BLOCK: tl.constexpr,
):  # fmt: skip
    """For one block of a row, overwrite the outputs in OWN with their terms. SUMS holds the whole row's Σ f and Σ u."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logp, slope = _logps(OWN, OWN_NORMALISER, own_scale, own_cap, row, columns, width)
    logq, _ = _logps(OTHER, OTHER_NORMALISER, other_scale, other_cap, row, columns, width)
    _, u, p = _compute_f_and_u(logp, logq, mix, one_minus_mix, cap, lowest)
    terms = (u - p * tl.load(SUMS + 2 * row + 1)) * slope
    tl.store(OWN + row * width + columns, terms.to(OWN.dtype.element_ty), mask=columns < width)
