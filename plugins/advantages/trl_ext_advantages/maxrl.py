"""MaxRL: divide a group's centred rewards by their mean, which maximises the log of the pass rate."""

from collections.abc import Sequence
from statistics import fmean

from trl_ext import Group, Plugin, Run

_EPSILON = 1e-6


def relative_to_mean(rewards: Sequence[float], zero: float = 0.0) -> list[float]:
    """Return A_i = (r_i − μ) / (μ + ε), with the rewards measured from `zero`. No reward may be below `zero`."""
    mean = fmean(rewards)
    return [(reward - mean) / (mean - zero + _EPSILON) for reward in rewards]


class MaxRl(Plugin):
    """Weights each prompt by the inverse of its pass rate, so that rare successes count most."""

    paper = "Maximum Likelihood Reinforcement Learning, arXiv 2602.02710"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "A group of one rollout gets 0. The authors' code gives it r / ε, a million for a right answer.",
        "If a reward is below `lowest_reward`, its group is measured from that reward. In the authors' code a "
        "negative mean flips every sign.",
    )

    lowest_reward: float = 0.0
    """The total reward of a plain failure, from which the mean is measured. `scale_rewards` does not apply."""

    def setup(self, run: Run) -> None:
        run.explain_idle("every group had zero variance")

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[float]]:
        return [self._advantages(group, run) for group in groups]

    def _advantages(self, group: Group, run: Run) -> list[float]:
        rewards = group.total_rewards
        run.count("groups_estimated", not group.flat)
        if group.flat:
            return [0.0] * len(rewards)
        if min(rewards) < self.lowest_reward:
            run.warn(
                f"a total reward is below lowest_reward ({self.lowest_reward:g}), so its group is measured from its "
                "own lowest reward instead. Set lowest_reward to the lowest total that your rewards can give."
            )
        return relative_to_mean(rewards, zero=min(self.lowest_reward, *rewards))
