"""RLOO's baseline: the mean reward of a prompt's other rollouts."""

import math
from collections.abc import Sequence
from statistics import stdev

from trl_ext import Group, Plugin, Run


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """r_i less the mean of the others. It is exactly 0 in a flat group, and in a group of one."""
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    total = math.fsum(rewards)
    return [reward - (total - reward) / (len(rewards) - 1) for reward in rewards]


class Rloo(Plugin):
    """Measures each rollout against the mean of the others, which gives an unbiased gradient."""

    paper = "Back to Basics, arXiv 2402.14740"
    sourcing = "TRL's RLOOTrainer; matches its outputs"
    departures = (
        "Only the baseline is RLOO's. The ratio, the normaliser and the KL penalty stay GRPO's; see the recipe.",
    )

    normalize_advantages: bool = False
    """Standardise the advantages over the batch. `scale_rewards` does not apply."""

    def setup(self, run: Run) -> None:
        run.explain_idle("every group was flat")

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[float]]:
        advantages = [leave_one_out(group.total_rewards) for group in groups]
        paired = [value for values in advantages if len(values) > 1 for value in values]
        run.count("rows_estimated", sum(map(bool, paired)))
        scale = stdev(paired) + 1e-4 if self.normalize_advantages and paired else 1.0  # their mean is 0 already
        return [[value / scale for value in values] for values in advantages]
