"""Small pairs of heads, and the plain formulas for comparing them."""

import math

import torch

from trl_ext.kernels import divergence_tiles
from trl_ext.kernels.divergence import HeadInputs, compute_divergence, compute_top_k_logps
from trl_ext.kernels.head import LogitTransform

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMULAS = {"forward": (0, None), "reverse": (1, None), "mixed": (0.3, None)}
FORMULAS |= {"capped forward": (0, 0.05), "capped reverse": (1, 0.05), "capped mixed": (0.7, 0.01)}
TOPS = {"own top": (5, False), "other's top": (5, True)}
KINDS = [*FORMULAS, *TOPS]
PARTS = ("hidden", "weight", "bias")


def random(*shape, seed):
    """Never contiguous. They are exact in bf16."""
    values = torch.randn(*shape, 2, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return values.to(DEVICE, torch.float32)[..., 0]


def heads(tokens=7, rows=(75, 70), soft_caps=(None, None)):
    """They differ in every way. In float32, four tokens keep their terms. No top 5 of `own` has a tie in bf16."""
    own = (
        random(tokens, 4, seed=0),
        random(rows[0], 4, seed=1),
        random(rows[0], seed=16),
        LogitTransform(1.3, soft_caps[0]),
    )
    other = random(tokens, 6, seed=3), random(rows[1], 6, seed=4) / 2, None, LogitTransform(0.8, soft_caps[1])
    return HeadInputs(*own), HeadInputs(*other)


def cut_finely(monkeypatch):
    """For `heads` in float32: chunks of three tokens, and tiles of two tokens and 32 entries."""
    monkeypatch.setattr(divergence_tiles, "CHUNK_BYTES", 3 * 70 * 8)
    monkeypatch.setattr(divergence_tiles, "TILES", dict.fromkeys(divergence_tiles.TILES, (2, 32)))


def cast(side, dtype, weight_dtype=None, trained=PARTS):
    dtypes = dtype, weight_dtype or dtype, weight_dtype or dtype
    parts = zip(PARTS, side[:3], dtypes, strict=True)
    return HeadInputs(
        *(x if x is None else x.detach().to(t).requires_grad_(n in trained) for n, x, t in parts), side.transform
    )


def by_kernel(kind, own, other, *gathering):
    if kind in TOPS:
        return compute_top_k_logps(own, other, *TOPS[kind], *gathering)
    return (compute_divergence(own, other, *FORMULAS[kind], *gathering),)


def by_formula(kind, own, other):
    size = min(len(own.weight), len(other.weight))
    p, q = _logps(own, size), _logps(other, size).detach()
    if kind in TOPS:
        k, of_other = TOPS[kind]
        ids = (q if of_other else p).argsort(dim=1, descending=True)[:, :k]
        return p.gather(1, ids), q.gather(1, ids)
    mix, cap = FORMULAS[kind]
    if mix in (0, 1):
        entries = p.exp() * (p - q) if mix else q.exp() * (q - p)
    else:
        m = torch.logaddexp(p + math.log(1 - mix), q + math.log(mix))
        entries = (1 - mix) * p.exp() * (p - m) + mix * q.exp() * (q - m)
    return (entries.clamp(max=math.inf if cap is None else cap).sum(dim=1),)


def _logps(side, size):
    """In float64, from a product in the dtype of the hidden states."""
    weight, bias = (x if x is None else x[:size].to(side.hidden.dtype) for x in side[1:3])
    output, (scale, cap) = torch.nn.functional.linear(side.hidden, weight, bias).double(), side.transform
    return (scale * (cap * (output / cap).tanh() if cap else output)).log_softmax(dim=1)


def with_gradients(results, own):
    trained = [part for part in own[:3] if part is not None and part.requires_grad]
    return [*results, *torch.autograd.grad((results[0] * random(*results[0].shape, seed=5)).sum(), trained)]


def assert_agrees(kind, own, other, tolerance=2e-5):
    """In the results, and in the gradient of each trained part."""
    actual, expected = (with_gradients(compare(kind, own, other), own) for compare in (by_kernel, by_formula))
    for ours, plain in zip(actual, expected, strict=True):
        assert (ours.shape, ours.requires_grad) == (plain.shape, plain.requires_grad)
        assert (ours.double() - plain).norm() <= tolerance * plain.double().norm()


def assert_equal_models_give_zero(kind):
    own = cast(heads(tokens=2)[0], torch.float32)
    assert not any(tensor.any() for tensor in with_gradients(by_kernel(kind, own, own), own))


def assert_extreme_logits_are_harmless(kind):
    """Each model all but rules out an entry that the other allows, and both forbid the last."""
    own, other = heads(tokens=2, rows=(70, 70))
    other = other._replace(bias=torch.zeros_like(own.bias))
    own.bias[0], other.bias[1] = -3e4, -3e4
    own.bias[-1] = other.bias[-1] = -math.inf
    own = cast(own, torch.float32)
    actual = with_gradients(by_kernel(kind, own, other), own)
    without_the_last = other._replace(weight=other.weight[:-1], bias=other.bias[:-1])
    for ours, plain in zip(actual, with_gradients(by_formula(kind, own, without_the_last), own), strict=True):
        assert (ours - plain).norm() <= 2e-5 * plain.norm()
