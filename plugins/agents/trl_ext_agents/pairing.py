"""Builds forks: sets of rollouts that are identical up to some turn, and were sampled independently from there."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from trl_ext import Group, Rollout, Run


class Fork(NamedTuple):
    rows: Sequence[Rollout]
    turn: int
    """The first turn that the rollouts do not share, counted from 0."""
    choices: int
    """The number of turns from which the branching turn was chosen."""


def by_branching(groups: Sequence[Group], run: Run) -> list[list[Fork]]:
    """Branch every rollout at a uniformly chosen turn, and return each group's (rollout, branch) pairs.

    A rollout is left out if its branch fails, cannot be scored, or has no token to train on.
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
    """Split the group into forks of two or more rollouts whose first turns have the same context."""
    by_context: defaultdict[Hashable, list[Rollout]] = defaultdict(list)
    for row in group.rollouts:
        if 0 in _trainable_turns(row):
            by_context[_first_context(row), row.images].append(row)
    return [Fork(rows, turn=0, choices=1) for rows in by_context.values() if len(rows) > 1]


def narrowed(row: Rollout, turn: int) -> Rollout:
    """Return the rollout with all tokens outside this turn masked."""
    span = row.turns[turn]
    return row.replace(mask=[covered and span.start <= i < span.end for i, covered in enumerate(row.mask)])


def _trainable_turns(row: Rollout) -> list[int]:
    """Return the turns that have unmasked tokens. A rollout without a reward has none."""
    if row.reward is None:
        return []
    return [i for i, turn in enumerate(row.turns) if any(row.mask[turn.start : turn.end])]


def _first_context(row: Rollout) -> tuple[int, ...]:
    if row.episode is not None and row.episode.prompts:
        return row.episode.prompts[0]
    return row.prompt_ids + row.completion_ids[: row.turns[0].start]
