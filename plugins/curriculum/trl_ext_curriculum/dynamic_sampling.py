"""DAPO's dynamic sampling."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Remedy, Run

_SHOWN = "On a tiny task it clearly beat plain GRPO per step, at over seven times the tokens."


def is_informative(scores: Sequence[float | None]) -> bool:
    """Return whether the known scores differ. A group of one rollout is kept, as in the authors' code."""
    return len(scores) == 1 or len(set(scores) - {None}) > 1


class DynamicSampling(Plugin):
    """Drops groups that are all right or all wrong, and samples new prompts until the batch is full."""

    paper = "DAPO, arXiv 2503.14476"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "At `max_rounds` it warns and trains on what it has, where the authors' code ends the run.",
        "A round samples one batch of prompts by default, as in the authors' config; their 32B script samples three.",
    )
    remedies = (
        Remedy("all-wrong", shown=_SHOWN),
        Remedy("all-right", shown=_SHOWN),
        Remedy("flat-groups", shown=_SHOWN, options={"metric": "reward"}),
    )

    metric: Literal["correct", "reward"] = "correct"
    """What must vary within a group: correctness, or the total reward."""
    max_rounds: int = Field(10, ge=0)
    """The maximum number of generation rounds per batch, including the first. 0 means no limit."""
    prompts_per_round: int | None = Field(None, ge=1)
    """The number of prompts that each round samples. By default, one batch's worth."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no group was all right or all wrong")
        rounds = f"up to {self.max_rounds}" if self.max_rounds else "any number of"
        return Needs(
            verdicts=self.metric == "correct",
            graded_form="metric: reward",
            traits=("drops flat groups",),
            cautions={"drops flat groups": "{other} also drops zero-variance groups, so this may only refill batches."},
            cost=f"{rounds} rounds of prompts for each batch",
            max_rounds=self.max_rounds,
            prompts_per_round=self.prompts_per_round,
        )

    def keep_group(self, group: Group) -> bool:
        if self.metric == "reward":
            return len(group.rollouts) == 1 or not group.flat
        return is_informative([rollout.correct for rollout in group.rollouts])
