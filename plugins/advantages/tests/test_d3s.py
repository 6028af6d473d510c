import itertools
import random
from statistics import pvariance

import pytest
import torch

from trl_ext.testing import FakeRun, PlainPolicy, make_group, make_trainer, relative_error, standardise, weight_update
from trl_ext_advantages.d3s import D3s, most_varied

SCRIPT = {"a": ["yes", "no", "maybe", "n"], "bb": ["yellowish", "never", "nah", "yo"]}


def by_length(completions, **_):
    return [len(text) ** 2 / 10 for text in completions]


def test_no_subset_has_a_larger_variance():
    rng = random.Random(0)
    for size in (1, 2, 3, 5, 8):
        values = [rng.choice([0, 0, rng.gauss(0, 1)]) for _ in range(8)]
        best = max(map(pvariance, itertools.combinations(values, size)))
        assert pvariance([values[i] for i in most_varied(values, size)]) == pytest.approx(best)


@pytest.mark.parametrize("scope", ["batch", "group"])
def test_the_loss_is_the_mean_over_the_top_tokens_of_the_most_varied_rows(scope):
    policy = PlainPolicy()
    groups = [[(a, p, t) for a, t in zip(standardise(by_length(ts)), ts, strict=True)] for p, ts in SCRIPT.items()]
    pools = [(groups[0] + groups[1], 4)] if scope == "batch" else [(group, 2) for group in groups]
    kept = [
        r for rows, n in pools for r in max(itertools.combinations(rows, n), key=lambda s: pvariance(x[0] for x in s))
    ]
    scores = torch.cat([abs(a) * policy.entropy(p, text) for a, p, text in kept])
    terms = torch.cat([a * policy.logps(p, text) for a, p, text in kept])
    policy.step(-terms[scores.argsort(descending=True)[: round(0.4 * len(terms))]].mean())
    trainer = make_trainer(SCRIPT, plugins=[{"d3s": {"initial_tokens": 0.4, "scope": scope}}], reward_funcs=by_length)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.parametrize(("progress", "rows", "tokens"), [(0, 2, 2), (0.5, 3, 9), (1, 4, 20)])
def test_both_shares_widen_with_progress(progress, rows, tokens):
    group = make_group([1, 0, 0, 0], ["abcd"] * 4, [2, -1, -1, -1])
    run = FakeRun(progress=progress)
    (shaped,) = D3s(initial_tokens=0.2, final_tokens=1).shape_advantages([group], run)
    assert (4 - run.metrics["rows_dropped"], sum(sum(row.mask) for row in shaped.rollouts)) == (rows, tokens)
