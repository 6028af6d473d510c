"""RLOO's baseline: the mean reward of a prompt's other rollouts."""

import math
from collections.abc import Sequence
from statistics import stdev

from trl_ext import Group, Plugin, Run


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Return each reward minus the mean of the others. It needs at least two rewards."""
    total = math.fsum(rewards)
    return [reward - (total - reward) / (len(rewards) - 1) for reward in rewards]


class Rloo(Plugin):
    """Measures each rollout against the mean of the others, which gives an unbiased gradient."""

    paper = "Back to Basics, arXiv 2402.14740"
    sourcing = "TRL's RLOOTrainer; matches its outputs"
    replaces_configs = ("RLOOConfig",)
    departures = (
        "Only the baseline is RLOO's. The ratio, the loss normalisation and the KL penalty stay GRPO's; see the "
        "recipe.",
    )

    normalize_advantages: bool = False
    """Standardise the advantages over the batch. `scale_rewards` does not apply."""

    def setup(self, run: Run) -> None:
        run.explain_idle("every group had zero variance")

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[float]]:
        advantages = []
        with_peers: list[float] = []  # the advantages from groups of more than one rollout
        for group in groups:
            values = [0.0] * len(group.rollouts) if group.flat else leave_one_out(group.total_rewards)
            advantages.append(values)
            if len(values) > 1:
                with_peers += values
        run.count("rows_estimated", sum(value != 0 for value in with_peers))
        if not self.normalize_advantages or not with_peers:
            return advantages
        scale = stdev(with_peers) + 1e-4  # their mean is 0 already
        return [[value / scale for value in values] for values in advantages]
