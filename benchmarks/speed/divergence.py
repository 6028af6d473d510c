"""Comparisons of two heads, forward and backward: the divergences and the top k, with a frozen and a trained head."""

from functools import partial
from importlib.util import find_spec

import torch
from trl.experimental.sdpo import loss_utils

from benchmarks.speed.measuring import DEVICE, DTYPE, GPU, alternate, now, peak_megabytes, reset_peak_memory, table
from benchmarks.work.head_work import Work
from trl_ext.kernels.divergence import HeadInputs, compute_divergence, compute_top_k_logps
from trl_ext.kernels.head import LogitTransform

TOKENS, VOCABULARY, SIZE = 1024, 151_936, 896  # both heads have the shape of Qwen2.5-0.5B's
SMALL_VOCABULARY = 16_384
TEMPERATURE, K = 0.9, 100
FORMULAS = {"forward KL": (0.0, None), "reverse KL": (1.0, None), "JSD": (0.5, None), "capped forward KL": (0.0, 0.05)}
BARE_ENTRIES = 32_768 if GPU else 4096
TOP_K = f"top {K}"
BARE, OURS, TRL = "bare products", "trl-ext", "TRL"


def make_heads(tokens, vocabulary, size, is_trained, device=DEVICE, dtype=DTYPE):
    """Own and other. Their logits have a deviation of about 3."""

    def head():
        hidden, weight = (torch.randn(rows, size, device=device, dtype=dtype) for rows in (tokens, vocabulary))
        return HeadInputs(hidden, weight.mul_(3 / size**0.5), None, LogitTransform(1 / TEMPERATURE))

    own = head()
    own.hidden.requires_grad_()
    own.weight.requires_grad_(is_trained)
    return own, head()


def ours(kind, own, other):
    if kind != TOP_K:
        return _gradients(compute_divergence(own, other, *FORMULAS[kind]), own)
    with_tails = map(loss_utils.add_tail_bucket, compute_top_k_logps(own, other, K, rank_by_other=False))
    return _gradients(loss_utils.compute_divergence(*with_tails, 0.5), own)


def trls(kind, own, other):
    """Its chunked divergence, or the loss of its SDPO trainer, which takes whole logits."""
    if kind != TOP_K:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

        return _gradients(ChunkedDivergenceFunction.apply(*own[:3], *other[:3], FORMULAS[kind][0], TEMPERATURE)[0], own)
    logits = (side.hidden @ side.weight.T / TEMPERATURE for side in (own, other))
    settings = {"distillation_topk": K, "distillation_alpha": 0.5, "distillation_add_tail": True}
    return _gradients(loss_utils.compute_topk_self_distillation_loss(*logits, **settings), own)


@torch.no_grad()
def bare(own, other):
    """The fewest products there can be, both heads' logits, and one for each gradient.

    Each takes all tokens and a part of the vocabulary, which on a CPU is faster than one call for the whole. Only the
    weight's gradient is kept.
    """
    of_weight = []
    for weight, other_weight in zip(own.weight.split(BARE_ENTRIES), other.weight.split(BARE_ENTRIES), strict=True):
        logits = torch.mm(own.hidden, weight.T)
        torch.mm(other.hidden, other_weight.T)
        torch.mm(logits, weight)
        if own.weight.requires_grad:
            of_weight.append(torch.mm(logits.T, own.hidden))
    return of_weight


def _gradients(losses, own):
    return torch.autograd.grad(losses.sum(), [part for part in (own.hidden, own.weight) if part.requires_grad])


def count(function, own, other):
    """The products, in units of one with a whole weight, and the most bytes held beyond inputs and gradients."""
    with Work() as work:
        gradients = function(own, other)
    return work.multiplications / (len(own.hidden) * own.weight.numel()), work.peak_bytes - _bytes(gradients)


def _bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def _measure(function, own, other, _):
    reset_peak_memory()
    megabytes, start = peak_megabytes(), now()
    gradients = function(own, other)
    return now() - start, peak_megabytes() - megabytes - _bytes(gradients) / 2**20


def run(options):
    if GPU:
        compare(TOKENS, VOCABULARY, SIZE, options.repeats)
        return
    print("Single runs. TRL's chunked divergence takes minutes at the full size, so it is only in the second table.\n")
    compare(TOKENS, VOCABULARY, SIZE, 1, with_trls_divergence=False)
    compare(TOKENS, SMALL_VOCABULARY, SIZE, 1)


def compare(tokens, vocabulary, size, repeats, with_trls_divergence=True):
    with_trls_divergence = with_trls_divergence and find_spec("trl.kernels.chunked_divergence")
    shapes = [(tokens, vocabulary, size, is_trained) for is_trained in (False, True)]
    lines = (line for shape in shapes for line in _lines(shape, repeats, with_trls_divergence))
    figures = "products", "seconds", "time against the bare products", "extra MB"
    table([f"{tokens:,} tokens, {vocabulary:,} × {size}", "", *figures], lines)


def _lines(shape, repeats, with_trls_divergence):
    functions = {("", BARE): bare}
    for kind in (*FORMULAS, TOP_K):
        functions[kind, OURS] = partial(ours, kind)
        if kind == TOP_K or (with_trls_divergence and FORMULAS[kind][1] is None):  # it has no cap
            functions[kind, TRL] = partial(trls, kind)
    heads = make_heads(*shape)
    sides = {name: partial(_measure, function, *heads) for name, function in functions.items()}
    if GPU:
        alternate(sides, 1)  # compiles the Triton kernels, and checks ours
    results = alternate(sides, repeats)
    results["", BARE] = min(results["", BARE], [*sides["", BARE](0)])  # or one slow run flatters every line
    # A CPU need not do the work again, and our count does not depend on the vocabulary.
    counted = heads if GPU else make_heads(shape[0], min(shape[1], SMALL_VOCABULARY), *shape[2:], device="meta")
    for (kind, name), (seconds, megabytes) in results.items():
        needs_a_device = name == TRL and kind != TOP_K
        products = count(functions[kind, name], *(heads if needs_a_device else counted))[0]
        figures = f"{products:.2f}", f"{seconds:.3g}", f"{seconds / results['', BARE][0]:.2f}×", f"{megabytes:,.0f}"
        yield [", ".join(filter(None, ["trained" if shape[-1] else "frozen", kind])), name, *figures]
