"""The estimators, and by simulation whether their intervals hold the truth as often as they say."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from trl_ext.analysis import accuracy, entropy_fit, intervals

TRIALS = 2000
SLACK = 3 * math.sqrt(0.05 * 0.95 / TRIALS)


def coverage(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


@pytest.mark.parametrize(("correct", "k"), [(0, 1), (2, 1), (2, 3), (1, 6), (4, 3)])
def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample(correct, k):
    subsets = list(itertools.combinations([True] * correct + [False] * (6 - correct), k))
    assert intervals.pass_at_k(6, correct, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_one_sample_a_prompt_gives_the_exact_binomial_interval():
    exact = stats.binomtest(7, 30).proportion_ci()
    assert intervals.proportion([1.0] * 7 + [0.0] * 23) == pytest.approx((7 / 30, exact.low, exact.high))


@pytest.mark.parametrize("shape", [(0.2, 0.2), (0.05, 2), (20, 20), (3, 0.3)])  # split, hard, alike, easy prompts
@pytest.mark.parametrize(("prompts", "k"), [(10, 1), (200, 1), (30, 4)])
def test_accuracy_intervals_cover_the_true_pass_at_k(shape, prompts, k):
    rng = np.random.default_rng(0)
    truth = 1 - stats.beta(*shape[::-1]).moment(k)
    table = np.array([intervals.pass_at_k(8, correct, k) for correct in range(9)])
    scores = table[rng.binomial(8, rng.beta(*shape, (TRIALS, prompts)))]
    estimates = [intervals.proportion(row.tolist(), 8 // k) for row in scores]
    assert coverage(estimates, truth) >= 0.95 - SLACK
    assert scores.mean() == pytest.approx(truth, abs=0.01)
    if prompts == 200:  # and they are not just wide
        assert np.mean([e.high - e.low for e in estimates]) < 1.6 * 2 * 1.96 * scores.mean(axis=1).std()


@pytest.mark.parametrize("seeds", [3, 8])
def test_paired_intervals_cover_the_true_difference_19_times_in_20(seeds):
    differences = np.random.default_rng(1).normal(0.03, 0.02, (TRIALS, seeds))
    assert coverage([intervals.paired(row.tolist()) for row in differences], 0.03) == pytest.approx(0.95, abs=SLACK)


def test_corrected_intervals_hold_all_at_once_and_uncorrected_ones_do_not():
    runs = np.random.default_rng(2).normal(size=(TRIALS // 2, 7, 5))
    differences = (runs[:, 1:] - runs[:, :1]).tolist()  # six arms that share a baseline, and do nothing

    def all_hold(comparisons):
        return np.mean([coverage([intervals.paired(d, comparisons) for d in arms], 0) == 1 for arms in differences])

    assert all_hold(6) >= 0.95 - SLACK
    assert all_hold(1) < 0.85


def test_unpaired_intervals_cover_with_unequal_spreads():
    rng = np.random.default_rng(3)
    pairs = zip(rng.normal(1, 3, (TRIALS, 3)).tolist(), rng.normal(0, 1, (TRIALS, 8)).tolist(), strict=True)
    assert 0.95 - SLACK <= coverage([intervals.unpaired(*pair) for pair in pairs], 1) < 0.99


def test_seeds_that_tie_by_chance_or_a_single_seed_prove_nothing():
    assert intervals.paired([0.01, 0.01, 0.01], resolution=0.01).low < 0
    assert intervals.paired([0.5]).low == intervals.unpaired([0.9], [0.1, 0.1]).low == -math.inf


def test_unscorable_prompts_are_left_out_and_unscorable_samples_are_misses():
    summary = accuracy.summarise([[True, None], [None, None], [True, True]], [2], {"level": [10, 10, 9]})
    assert (summary["unscorable"], summary["overall"]["prompts"]) == (1, 2)
    assert list(accuracy.metrics(summary).items()) == [
        ("held_out/pass@1", 0.75),
        ("held_out/pass@2", 1.0),
        ("held_out/level=9", 1.0),
        ("held_out/level=10", 0.5),
    ]


def test_the_entropy_fit_recovers_its_law_and_knows_when_it_fails():
    fit = entropy_fit.fit([(h, -0.2 * math.exp(h) + 0.9) for h in (0.9, 0.5, 0.3)])
    assert (fit.a, fit.b, fit.ceiling) == pytest.approx((0.2, 0.9, 0.7))
    assert entropy_fit.fit([(0.1, 0.2), (0.5, 0.6)]).ceiling is None
    assert entropy_fit.fit([(0.3, 0.2), (0.3, 0.6)]) is None
