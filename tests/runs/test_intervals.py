"""The estimators, and by simulation whether their intervals hold the truth as often as they say."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from trl_ext.runs import statistics

TRIALS = 2000
SLACK = 3 * math.sqrt(0.05 * 0.95 / TRIALS)


def coverage(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


@pytest.mark.parametrize(("correct", "k"), [(0, 1), (2, 1), (2, 3), (1, 6), (4, 3)])
def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample(correct, k):
    subsets = list(itertools.combinations([True] * correct + [False] * (6 - correct), k))
    assert statistics.pass_at_k(6, correct, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_one_sample_a_prompt_gives_the_exact_binomial_interval():
    exact = stats.binomtest(7, 30).proportion_ci()
    assert statistics.proportion_interval([1.0] * 7 + [0.0] * 23) == pytest.approx((7 / 30, exact.low, exact.high))


@pytest.mark.parametrize("shape", [(0.2, 0.2), (0.05, 2), (20, 20), (3, 0.3)])  # split, hard, alike, easy prompts
@pytest.mark.parametrize(("prompts", "k"), [(10, 1), (200, 1), (30, 4)])
def test_accuracy_intervals_cover_the_true_pass_at_k(shape, prompts, k):
    rng = np.random.default_rng(0)
    truth = 1 - stats.beta(*shape[::-1]).moment(k)
    table = np.array([statistics.pass_at_k(8, correct, k) for correct in range(9)])
    scores = table[rng.binomial(8, rng.beta(*shape, (TRIALS, prompts)))]
    estimates = [statistics.proportion_interval(row.tolist(), 8 // k) for row in scores]
    assert coverage(estimates, truth) >= 0.95 - SLACK
    assert scores.mean() == pytest.approx(truth, abs=0.01)
    if prompts == 200:  # and they are not just wide
        assert np.mean([e.high - e.low for e in estimates]) < 1.6 * 2 * 1.96 * scores.mean(axis=1).std()


REWARDS = {  # each gives scores of a shape (trials, prompts, samples), and has this mean
    "unbounded": (lambda rng, s: rng.normal(-5, 1, (*s[:2], 1)) + rng.normal(0, 1, s), -5),
    "marks near the top": (lambda rng, s: 1.0 + rng.binomial(9, rng.beta(5, 1, (*s[:2], 1)), s), 8.5),
    "sparse": (lambda rng, s: (rng.random(s) < rng.beta(0.1, 1.9, (*s[:2], 1))) * rng.random(s), 0.025),
    "a rare penalty": (lambda rng, s: (rng.random(s) < 0.03) * -rng.random(s), -0.015),
    "verdicts": (lambda rng, s: 1.0 * (rng.random(s) < rng.beta(0.2, 0.6, (*s[:2], 1))), 0.25),
    "long-tailed": (lambda rng, s: rng.lognormal(0, 1, (*s[:2], 1)) * np.ones(s), math.exp(0.5)),
    "very long-tailed": (lambda rng, s: rng.lognormal(0, 2, (*s[:2], 1)) * np.ones(s), math.exp(2)),
}


def reward_intervals(kind, prompts, samples, unscored=0.0, trials=TRIALS):
    """Those of the trials that claim one."""
    rng = np.random.default_rng(4)
    scores = REWARDS[kind][0](rng, (trials, prompts, samples))
    drawn = np.where(rng.random(scores.shape) < unscored, None, scores).tolist()
    found = [statistics.summarise_reward(trial, {})["overall"] for trial in drawn]
    return [statistics.Estimate(one["mean"], one["low"], one["high"]) for one in found if one["low"] is not None]


@pytest.mark.parametrize(
    ("kind", "prompts", "samples", "unscored"),
    [
        ("very long-tailed", 30, 1, 0),
        ("sparse", 30, 8, 0),
        ("verdicts", 10, 4, 0.3),
        *(
            pytest.param(kind, prompts, 8, unscored, marks=pytest.mark.long)
            for kind in REWARDS
            for prompts, unscored in [(30, 0.3), (200, 0)]
        ),
    ],
)
def test_reward_intervals_cover_the_true_mean(kind, prompts, samples, unscored):
    estimates = reward_intervals(kind, prompts, samples, unscored)
    assert len(estimates) > 0.8 * TRIALS
    assert coverage(estimates, REWARDS[kind][1]) >= 0.95 - SLACK


@pytest.mark.parametrize("prompts", [30, 100])
def test_a_total_allows_for_successes_that_were_too_rare_to_be_seen(prompts):
    rng, estimates = np.random.default_rng(0), []
    for _ in range(400):
        solved, formatted = rng.random((2, prompts, 1)) < [[[0.02]], [[0.7]]]
        found = statistics.summarise_reward((solved + 0.1 * formatted).tolist(), {}, float(not solved.any()))["overall"]
        estimates.append(statistics.Estimate(found["mean"], found["low"], found["high"]))
    assert coverage(estimates, 0.09) >= 0.95


def test_the_interval_of_a_symmetric_reward_is_not_just_wide():
    widths = [estimate.high - estimate.low for estimate in reward_intervals("unbounded", 200, 1, trials=50)]
    assert np.mean(widths) < 1.3 * 2 * 1.96 * math.sqrt(2 / 200)


def test_too_few_prompts_give_a_graded_reward_no_interval():
    assert reward_intervals("unbounded", 29, 8, trials=5) == []


@pytest.mark.parametrize(("usual", "rare"), [(1, 10), (10, 1), (0, 0.5)])
def test_a_reward_interval_stays_within_the_scale(usual, rare):
    found = statistics.summarise_reward([[usual]] * 29 + [[rare]], {})["overall"]
    assert min(usual, rare) <= found["low"] < found["mean"] < found["high"] <= max(usual, rare)


@pytest.mark.parametrize("seeds", [3, 8])
def test_paired_intervals_cover_the_true_difference_19_times_in_20(seeds):
    differences = np.random.default_rng(1).normal(0.03, 0.02, (TRIALS, seeds))
    assert coverage([statistics.paired_interval(row.tolist()) for row in differences], 0.03) == pytest.approx(
        0.95, abs=SLACK
    )


def test_corrected_intervals_hold_all_at_once_and_uncorrected_ones_do_not():
    runs = np.random.default_rng(2).normal(size=(TRIALS // 2, 7, 5))
    differences = (runs[:, 1:] - runs[:, :1]).tolist()  # six arms that share a baseline, and do nothing

    def all_hold(comparisons):
        return np.mean(
            [coverage([statistics.paired_interval(d, comparisons) for d in arms], 0) == 1 for arms in differences]
        )

    assert all_hold(6) >= 0.95 - SLACK
    assert all_hold(1) < 0.85


def test_unpaired_intervals_cover_with_unequal_spreads():
    rng = np.random.default_rng(3)
    pairs = zip(rng.normal(1, 3, (TRIALS, 3)).tolist(), rng.normal(0, 1, (TRIALS, 8)).tolist(), strict=True)
    assert 0.95 - SLACK <= coverage([statistics.unpaired_interval(*pair) for pair in pairs], 1) < 0.99


def test_seeds_that_tie_by_chance_or_a_single_seed_prove_nothing():
    assert statistics.paired_interval([0.01, 0.01, 0.01], resolution=0.01).low < 0
    assert statistics.paired_interval([0.5]).low == statistics.unpaired_interval([0.9], [0.1, 0.1]).low == -math.inf


def test_prompts_without_verdicts_are_left_out():
    summary = statistics.summarise_accuracy([[True, False], [None, None], [True, True]], [2], {"level": [10, 10, 9]})
    assert (summary["unscorable"], summary["overall"]["prompts"]) == (1, 2)
    assert list(statistics.evaluation_metrics(summary).items()) == [
        ("held_out/pass@1", 0.75),
        ("held_out/pass@2", 1.0),
        ("held_out/level=9", 1.0),
        ("held_out/level=10", 0.5),
    ]
