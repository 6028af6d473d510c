"""The work of an update, counted through the real trainer, against its floor and against stock TRL's."""

import pytest

from benchmarks.work import counting, partial_rollouts


def test_an_update_reads_little_more_than_each_live_token_once():
    assert 0.99 < counting.positions_over_floor() <= 1.1
    assert counting.positions_over_floor(paths=None) > 3.5


def test_plugins_without_a_sampler_cost_one_packed_pass():
    assert 1.9 < counting.positions_over_floor(plugins=("edge-advantage", "clip-cov")) <= 2.5


def test_attention_meets_the_shared_prompt_once():
    assert 0.99 < counting.pairs_over_needed() <= 1.25


def test_eight_ranks_are_equally_busy():
    assert counting.busiest_over_mean(8) <= 1.1


def test_no_pass_has_more_positions_than_trls_largest():
    largest = max(counting.work(paths=None).passes)
    assert max(counting.work().passes) <= largest
    assert max(counting.work(plugins=("edge-advantage", "clip-cov")).passes) <= largest


@pytest.mark.parametrize("prompt_tokens", [10, pytest.param(200, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "paths",
    [pytest.param(paths, marks=() if paths == ("dead_rows",) else pytest.mark.long) for paths in counting.CHOICES],
    ids=" ".join,
)
def test_no_choice_of_paths_does_more_than_trl(paths, prompt_tokens):
    assert counting.positions_over_trls(paths, prompt_tokens) <= 1
    ours, stock = (counting.work(side, prompt_tokens=prompt_tokens) for side in (paths, None))
    assert max(ours.passes) <= max(stock.passes)


@pytest.mark.slow
def test_partial_rollouts_halve_the_decoding_steps_with_twice_as_many_rollouts_in_flight():
    plain, partial = partial_rollouts.count(), partial_rollouts.count("partial-rollouts")
    assert partial.trained_rollouts == plain.trained_rollouts
    assert partial.steps <= plain.steps / 2
    assert partial.most_in_flight <= 2 * plain.most_in_flight
