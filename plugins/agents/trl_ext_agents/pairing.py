"""Forms forks: the rows of a group that are the same up to some turn, and were sampled apart from there on."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from trl_ext import Group, Rollout, Run


class Fork(NamedTuple):
    rows: Sequence[Rollout]
    turn: int
    """The first turn that they do not share, counted from 0."""
    choices: int
    """The number of turns from which that one was drawn."""


def by_branching(groups: Sequence[Group], run: Run) -> list[list[Fork]]:
    """For each group, each of its rows with a branch of its own, from a turn that is drawn uniformly.

    A row is left out if its branch is lost, cannot be scored, or has no token to train on.
    """
    points, places = [], []
    for i, group in enumerate(groups):
        for row in group.rollouts:
            if turns := _trainable_turns(row):
                points.append((group, row, turns[run.rng.integers(len(turns))]))
                places.append((i, len(turns)))

    forks: list[list[Fork]] = [[] for _ in groups]
    for (_, row, turn), (i, choices), branch in zip(points, places, run.branch(points), strict=True):
        if branch is not None and turn in _trainable_turns(branch):
            forks[i].append(Fork((row, branch), turn, choices))
    return forks


def at_first_turn(group: Group) -> list[Fork]:
    """The group's own rows, in sets of two or more whose first turns read the same."""
    by_context: defaultdict[Hashable, list[Rollout]] = defaultdict(list)
    for row in group.rollouts:
        if 0 in _trainable_turns(row):
            by_context[_first_context(row), row.images].append(row)
    return [Fork(rows, turn=0, choices=1) for rows in by_context.values() if len(rows) > 1]


def narrowed(row: Rollout, turn: int) -> Rollout:
    """The row with its mask cut down to that turn."""
    span = row.turns[turn]
    return row.replace(mask=[covered and span.start <= i < span.end for i, covered in enumerate(row.mask)])


def _trainable_turns(row: Rollout) -> list[int]:
    """The turns that the mask reaches. A row without a reward has none."""
    if row.reward is None:
        return []
    return [i for i, turn in enumerate(row.turns) if any(row.mask[turn.start : turn.end])]


def _first_context(row: Rollout) -> tuple[int, ...]:
    if row.episode is not None and row.episode.prompts:
        return row.episode.prompts[0]
    return row.prompt_ids + row.completion_ids[: row.turns[0].start]
