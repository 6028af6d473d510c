"""Finds rollouts on which the policy has drifted far from the initial policy.

A policy that trains on its own samples without a reward treats its errors as targets, and so makes more of them.
"""

from collections.abc import Sequence
from itertools import compress
from statistics import fmean

from trl_ext import Frozen, Rollout, Run

_INITIAL = "initial"
DRIFT_COST = ", and forward passes of the policy and the initial policy over every rollout"


def drift_models(limit: float | None) -> dict[str, Frozen] | None:
    """Return the `Needs.models` that `find_drifted` needs for this limit."""
    return None if limit is None else {_INITIAL: Frozen()}


def find_drifted(
    rollouts: Sequence[Rollout], limit: float | None, run: Run, contexts: Sequence[Sequence[int] | None] | None = None
) -> list[bool]:
    """Return, for each rollout, whether the token mean of log π − log π₀ is above `limit`. Every rank must call this.

    `contexts` has the ids of the prompts that the rollouts were sampled under, where those are not their own.
    """
    if limit is None or not rollouts:
        return [False] * len(rollouts)
    current, initial = (run.logprobs(rollouts, model=model, contexts=contexts) for model in (None, _INITIAL))
    drifted = []
    for rollout, now, at_first in zip(rollouts, current, initial, strict=True):
        log_ratios = [a - b for a, b in compress(zip(now.logps, at_first.logps, strict=True), rollout.mask)]
        drifted.append(bool(log_ratios) and fmean(log_ratios) > limit)
        run.log("drifted_share", drifted[-1])
    return drifted
