"""Log-probs over candidate sets, against a float64 formula on the full logits."""

import numpy as np
import pytest
import torch

from trl_ext.kernels import candidates
from trl_ext.kernels.divergence import HeadInputs
from trl_ext.kernels.head import LogitTransform
from trl_ext.models.candidates import pack_candidate_sets
from trl_ext.testing import relative_error


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("trained", [(True, True, True), (True, False, False), (False, True, False)], ids=str)
def test_values_and_gradients_match_the_formula_over_several_chunks(monkeypatch, cap, trained):
    monkeypatch.setattr(candidates, "_CHUNK_TOKENS", 4)
    rng, _ = np.random.default_rng(0), torch.manual_seed(0)
    tensors = [
        torch.randn(*shape).requires_grad_(on) for shape, on in zip([(11, 6), (40, 6), (40,)], trained, strict=True)
    ]
    sets = [rng.choice(40, size, replace=False).tolist() for size in [1, 40, *rng.integers(1, 9, 9)]]
    targets, upstream = [int(rng.choice(ids)) for ids in sets], torch.randn(11)
    logps = candidates.compute_candidate_logps(
        HeadInputs(*tensors, LogitTransform(1.4, cap)), pack_candidate_sets(targets, sets)
    )

    outputs = torch.nn.functional.linear(*(tensor.double() for tensor in tensors))
    logits = 1.4 * (outputs if cap is None else cap * (outputs / cap).tanh())
    expected = torch.stack([row[y] - row[ids].logsumexp(0) for row, y, ids in zip(logits, targets, sets, strict=True)])
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    ours, theirs = (
        (values, *torch.autograd.grad(values @ upstream.to(values), leaves)) for values in (logps, expected)
    )
    for actual, wanted in zip(ours, theirs, strict=True):
        assert relative_error(actual.detach().double(), wanted.detach().double()) < 1e-5


def test_a_set_starts_with_its_sampled_token_even_if_it_lacked_it():
    packed = pack_candidate_sets([5, 6, 7, 8], [[1, 5, 2], [], [3], [8]])
    assert (packed.ids.tolist(), packed.counts.tolist()) == ([5, 1, 2, 7, 3, 8], [3, 0, 2, 1])
    assert pack_candidate_sets([5], [[]]) is None
