"""Plans of passes, on random rows: every row is in one pass, within the memory, and no worse than the plain cut."""

import random

import pytest

from trl_ext.fast.packing import (
    PackedSequence,
    RolloutInput,
    count_padded_positions,
    plan_packed_passes,
    plan_padded_passes,
)


def random_rows(draw):
    """With few kinds of token, so that rows and prompts run into one another, and some rows are the same."""

    def ids(most):
        return tuple(draw.choices(range(3), k=draw.randint(1, draw.choice([2, most]))))

    prompts = [(ids(40), draw.choice([0, 0, 3])) for _ in range(draw.randint(1, 6))]
    return [RolloutInput(prompt, ids(60), pad) for prompt, pad in draw.choices(prompts, k=draw.randint(0, 40))]


def passes_of(plan, rows, ranks):
    assert len(plan) == ranks
    assert len({len(own) for own in plan}) == 1
    assert plan[0]
    assert sorted(i for own in plan for members in own for i in members) == list(range(len(rows)))
    return [[rows[i] for i in members] for own in plan for members in own if members]


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_packed_passes_keep_to_the_budget(ranks):
    draw = random.Random(ranks)
    for _ in range(60):
        rows = random_rows(draw)
        budget = draw.randint(1, 4) * max((count_padded_positions([row]) for row in rows), default=0)
        for members in passes_of(plan_packed_passes(rows, budget, ranks), rows, ranks):
            packing = PackedSequence(members, "cpu")
            positions = packing.ids.numel()
            assert positions + (packing.unpack_index.numel() - positions) / 8 <= budget


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_padded_passes_pad_no_more_than_any_micro_batches(ranks):
    draw = random.Random(ranks)
    for _ in range(200):
        rows = sorted(random_rows(draw), key=lambda row: row.left_pad + row.size)
        rows = rows[len(rows) % 4 :]
        micro_batches = [count_padded_positions(rows[start : start + 4]) for start in range(0, len(rows), 4)]
        live = [row for row in rows if draw.random() < 0.9]
        sizes = list(map(count_padded_positions, passes_of(plan_padded_passes(live, 4, ranks), live, ranks)))
        assert sum(sizes) <= sum(micro_batches)
        assert max(sizes, default=0) <= max(micro_batches, default=0)


def test_a_group_stays_in_one_pass_if_it_fits():
    rows = [RolloutInput((group,) * 100, (row,) * 10) for row in range(4) for group in range(3)]
    (passes,) = plan_packed_passes(rows, 250, 1)
    assert sorted(map(sorted, passes)) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_rows_with_a_prompt_for_each_turn_count_every_prompt():
    episode = RolloutInput((1,) * 5, (2,) * 6, turns=(((0, 3), (1,) * 50), ((3, 6), (3,) * 50)))
    assert count_padded_positions([episode]) == 2 * 53
    assert plan_packed_passes([episode, episode], 150, 1) == [[[0], [1]]]
