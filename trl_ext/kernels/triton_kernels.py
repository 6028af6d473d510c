# mypy: disable-error-code="no-untyped-def,untyped-decorator"
"""The Triton programs, which `triton_ops` launches.

Offsets are 64-bit, and the arithmetic is float32. `head` and `divergence_tiles` define the "terms" that some of these
programs write.
"""

import triton
import triton.language as tl


@triton.jit
def _exp(values):
    """Return exp(values). It takes fewer instructions than `tl.exp`, because it flushes subnormal results to 0."""
    return tl.exp2(values * 1.4426950408889634)


@triton.jit
def _logits(outputs, columns, width, scale, cap):
    """Return a block of logits from the head's outputs, and the soft cap's slope at each. The cap may be None."""
    z = tl.load(outputs + columns, mask=columns < width, other=0).to(tl.float32)
    slope = tl.full(z.shape, 1.0, tl.float32)
    if cap is not None:
        small = _exp(-2 * tl.abs(z / cap))
        tanh = tl.where(z / cap < 0, small - 1, 1 - small) / (1 + small)
        z, slope = cap * tanh, 1 - tanh * tanh
    return z * scale, slope


@triton.jit
def _at_least(values, lowest):
    """Clamp the values from below. Unlike `tl.maximum`, this keeps a NaN."""
    return tl.where(values < lowest, lowest, values)


@triton.jit
def fold_kernel(
    TILE, TARGETS, first_entry, STATE, NEW_STATE, WEIGHTED_ROWS, row_size, scale, cap, lowest,
    width, BLOCK: tl.constexpr,
):  # fmt: skip
    """For one token, add a tile of the head's outputs to its online softmax, and overwrite them with their terms.

    One block holds the whole row, so it is read once. The token's `row_size` values in WEIGHTED_ROWS are rescaled if
    the peak has risen. There is no race between warps, because the state is not updated in place, and every term
    depends on the peak, for which the whole row has already been read.
    """
    row, tokens, columns = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, BLOCK)
    outputs, target_column = TILE + row * width, (tl.load(TARGETS + row) - first_entry).to(tl.int32)
    found, _ = _logits(outputs, tl.where(target_column < 0, width, target_column), width, scale, cap)
    z, slope = _logits(outputs, columns, width, scale, cap)
    old_peak = tl.load(STATE + row)
    peak = tl.maximum(old_peak, tl.max(tl.where(columns < width, z, old_peak)))
    exponents = _at_least(z - peak, lowest)
    terms = tl.where((columns < width) & (columns != target_column), _exp(exponents), 0.0)
    tl.store(outputs + columns, (terms * slope).to(TILE.dtype.element_ty), mask=columns < width)
    decay, old_sum = _exp(old_peak - peak), tl.load(STATE + tokens + row)
    old_moment = tl.load(STATE + 2 * tokens + row) + (old_peak - peak) * old_sum
    tl.store(NEW_STATE + row, peak)
    tl.store(NEW_STATE + tokens + row, decay * old_sum + tl.sum(terms))
    tl.store(NEW_STATE + 2 * tokens + row, decay * old_moment + tl.sum(terms * exponents))
    tl.store(NEW_STATE + 3 * tokens + row, tl.load(STATE + 3 * tokens + row) + found)
    if peak > old_peak:
        for start in range(0, row_size, 2048):
            places = start + tl.arange(0, 2048)
            sums = WEIGHTED_ROWS + row * row_size + places
            tl.store(sums, tl.load(sums, mask=places < row_size) * decay, mask=places < row_size)


@triton.jit
def _logps(OUTPUTS, NORMALISER, scale, cap, row, columns, width):
    """Return a block of a row's log-probs, and the soft cap's slope at each.

    Log-probs are clamped to −1e30, which is also the value of the columns past the end of the row.
    """
    z, slope = _logits(OUTPUTS + row * width, columns, width, scale, cap)
    logps = z - tl.load(NORMALISER + 2 * row) - tl.load(NORMALISER + 2 * row + 1)
    return tl.where(columns < width, _at_least(logps, -1e30), -1e30), slope


@triton.jit
def normalise_kernel(OUTPUTS, NORMALISER, scale, cap, width, BLOCK: tl.constexpr):
    """For one row, store its highest logit and log Σ exp(z − highest). Each lane keeps its own, so it is read once."""
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.full((BLOCK,), -1e30, tl.float32)
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z, _ = _logits(OUTPUTS + row * width, columns, width, scale, cap)
        z = tl.where(columns < width, _at_least(z, -1e30), -1e30)
        ratio = _exp(-tl.abs(z - peaks))  # of the lower to the higher
        totals = tl.where(z > peaks, totals * ratio + 1, totals + ratio)
        peaks = tl.maximum(peaks, z)
    peak = tl.max(peaks)
    tl.store(NORMALISER + 2 * row, peak)
    tl.store(NORMALISER + 2 * row + 1, tl.log(tl.sum(totals * _exp(peaks - peak))))


@triton.jit
def overwrite_kernel(TILE, tile_width, first_entry, IDS, VALUES, width, BLOCK: tl.constexpr):
    """For one block of a row's `width` entries IDS, write VALUES at those that lie in the tile."""
    row = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.load(IDS + row * width + places, mask=places < width, other=-1) - first_entry
    values = tl.load(VALUES + row * width + places, mask=places < width).to(TILE.dtype.element_ty)
    tl.store(TILE + row * tile_width + columns, values, mask=(columns >= 0) & (columns < tile_width))


@triton.jit
def probabilities_kernel(OUTPUTS, NORMALISER, scale, cap, width, BLOCK: tl.constexpr):
    """For one block of a row, overwrite the outputs with p times the soft cap's slope."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logps, slope = _logps(OUTPUTS, NORMALISER, scale, cap, row, columns, width)
    terms = _exp(logps) * slope
    tl.store(OUTPUTS + row * width + columns, terms.to(OUTPUTS.dtype.element_ty), mask=columns < width)


@triton.jit
def _compute_f_and_u(logp, logq, mix, one_minus_mix, cap, lowest):
    """Return f, u and p for each entry, as `divergence_tiles` defines them."""
    if mix == 0:
        p, q = _exp(logp), _exp(logq)
        f, u, capped_u = q * (logq - logp), p - q, p
    elif one_minus_mix == 0:
        p = _exp(logp)
        f = p * (logp - logq)
        u, capped_u = f, -p
    else:
        floored_logp, floored_logq = _at_least(logp, lowest), _at_least(logq, lowest)
        p, q = _exp(floored_logp), _exp(floored_logq)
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
    """For one row, store Σ f and Σ u."""
    row = tl.program_id(0).to(tl.int64)
    f_sums = tl.zeros((BLOCK,), tl.float32)
    u_sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logp, _ = _logps(OWN, OWN_NORMALISER, own_scale, own_cap, row, columns, width)
        logq, _ = _logps(OTHER, OTHER_NORMALISER, other_scale, other_cap, row, columns, width)
        f, u, _ = _compute_f_and_u(logp, logq, mix, one_minus_mix, cap, lowest)
        f_sums += tl.where(columns < width, f, 0.0)
        u_sums += tl.where(columns < width, u, 0.0)
    tl.store(SUMS + 2 * row, tl.sum(f_sums))
    tl.store(SUMS + 2 * row + 1, tl.sum(u_sums))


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
