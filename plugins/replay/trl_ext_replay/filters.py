"""SPEAR's filters, which find the sampled groups and rollouts that are not worth training on."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import stdev

from trl_ext import Group, Rollout, Run
from trl_ext.prompts import last_turn
from trl_ext.rewards import marked_answer


def kept_count(groups: int, share: float) -> int:
    """Return ⌊share · groups⌋, or at least 1."""
    return max(math.floor(share * groups + 1e-9), 1)


def least_varied(groups: Sequence[Group], keep_share: float) -> list[Group]:
    """Return the groups to drop, keeping those whose rewards vary most. Earlier groups win ties."""

    def spread(group: Group) -> float:
        rewards = group.total_rewards
        return round(stdev(rewards), 9) if len(rewards) > 1 else 0.0

    return sorted(groups, key=spread, reverse=True)[kept_count(len(groups), keep_share) :]


def most_repeats(ids: Sequence[int], length: int) -> int:
    """Count the occurrences of the most frequent n-gram of `length` tokens. Occurrences may overlap."""
    runs = Counter(tuple(ids[start : start + length]) for start in range(len(ids) - length + 1))
    return max(runs.values(), default=0)


def is_unanswered(row: Rollout, run: Run) -> bool:
    """Whether the last turn has no marked final answer. A correct rollout always counts as answered."""
    return not row.correct and not marked_answer(last_turn(run, row))


def is_unreadable(row: Rollout, run: Run) -> bool:
    """Whether the policy wrote tokens that decode to invalid UTF-8. Tool results are not checked."""
    turns = [run.decode(row.completion_ids[turn.start : turn.end]) for turn in row.turns]
    text = "".join(turns)
    if not row.finished:  # the length limit may have cut a character in two
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    return "\N{REPLACEMENT CHARACTER}" in text
