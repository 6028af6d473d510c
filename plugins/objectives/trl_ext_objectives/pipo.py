"""PIPO: the next batch's mean reward decides whether the last update is repeated, or partly undone."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Rollout, Run, Surrogate, Tokens


def improvement(mean: float, earlier: Sequence[float]) -> float:
    """Return ξ = clamp(μ − m, −5, 5) / σ, where m and σ describe the earlier means. A σ near 0 is replaced by 1."""
    usual, spread = fmean(earlier), pstdev(earlier)
    if math.isclose(mean, usual, rel_tol=1e-9, abs_tol=1e-12):
        return 0.0
    return min(max(mean - usual, -5), 5) / (spread if spread >= 1e-6 else 1.0)


def with_coefficients(rows: Sequence[Rollout], xi: float) -> list[Rollout]:
    """Return a group's rollouts with C = clamp(ξ · G · A / Σ |A|, −10, 10) as their advantages."""
    factor = xi * len(rows) / (sum(map(_size, rows)) + 1e-6)
    return [row.replace(advantage=np.clip(np.multiply(row.advantage or 0.0, factor), -10, 10).tolist()) for row in rows]


def _size(row: Rollout) -> float:
    """Return |A|. For per-token advantages, return its mean over the policy's tokens."""
    advantage = row.advantage or 0.0
    return fmean(map(abs, row.own(advantage))) if isinstance(advantage, tuple) else abs(advantage)


class Pipo(Plugin):
    """Trains on the previous batch again: to reinforce its update if the mean reward rose, or to undo it if not."""

    paper = "Policy Improvement Reinforcement Learning, arXiv 2604.00860"
    sourcing = "authors' code; ξ and the coefficients match their outputs. The paper's loss is from third-party notes"
    departures = (
        "The window holds each earlier batch once. The authors' code records each mean twice, and includes the "
        "current one.",
        "The extra pass uses PPO's clip, as in the paper. The authors' code caps the ratio only from above, whatever "
        "the advantage's sign.",
        "The extra pass is normalised by loss_type. The authors' code takes each micro-batch's token mean.",
    )

    window: int = Field(8, ge=1, le=10_000)
    """K: how many earlier batches a new mean reward is compared with. Nothing happens in the first K batches."""
    negative_scale: float = Field(0.1, ge=0)
    """λ: the weight of a pass that undoes an update. At 0, updates are never undone."""
    interval: int = Field(1, ge=1)
    """The extra pass is considered once in this many batches."""
    dead_zone: float = Field(0.0, ge=0)
    """The extra pass is skipped if |ξ| is at most this."""

    _batch: int = PrivateAttr()
    _means: list[float] = PrivateAttr()
    """The mean rewards of the last K batches."""
    _previous: list[Group] = PrivateAttr()
    """The previous batch, kept only if the next batch may train on it again."""

    def setup(self, run: Run) -> Needs:
        self.load_state_dict({"batch": 0, "means": [], "previous": []})
        run.warn_if_shorter(self.window + 1, "batches", f"It starts after {self.window} batches. Lower `window`.")
        run.explain_idle(f"the mean reward never moved after the first {self.window} batches; see `window`")
        confounded = (
            "it treats a change in the mean reward as progress, and {other} changes the mean reward by choosing "
            "prompts."
        )
        return Needs(
            further_steps=True,
            token_scope="row",
            cautions={"select_prompts": confounded},
            cost="training on each batch a second time",
        )

    def end_step(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        self._batch += 1
        rewards = [reward for group in drawn for reward in group.total_rewards]
        if rewards:
            if self._previous:
                self._go_back(improvement(fmean(rewards), self._means), run)
            self._means = [*self._means, fmean(rewards)][-self.window :]

        next_goes_back = len(self._means) >= self.window and (self._batch + 1) % self.interval == 0
        self._previous = self._to_keep(trained, run) if next_goes_back else []

    def objective(self, tokens: Tokens, run: Run) -> Surrogate:
        """Return PPO's clipped loss. The extra pass cannot use the run's loss, which may ignore an advantage's sign."""
        low, high = run.epsilons
        return Surrogate((tokens.logps - tokens.old_logps).clamp(-20, 20), tokens.advantages, 1 - low, 1 + high)

    def state_dict(self) -> dict[str, Any]:
        return {"batch": self._batch, "means": self._means, "previous": self._previous}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batch, self._means, self._previous = state["batch"], state["means"], state["previous"]

    def _to_keep(self, trained: list[Group], run: Run) -> list[Group]:
        """Return the groups with their old log-probs and without dataset rows, or [] if every advantage is 0."""
        rows = [row for group in trained for row in group.rollouts]
        if not any(row.has_advantage for row in rows):
            return []
        stamped = iter(run.stamped([row for row in rows if row.behaviour_logps is None]))
        kept = []
        for group in trained:
            own = [next(stamped) if row.behaviour_logps is None else row for row in group.rollouts]
            kept.append(Group(group.prompt_id, {}, tuple(own)))
        return kept

    def _go_back(self, xi: float, run: Run) -> None:
        """Queue the extra pass over the previous batch, in as many optimiser steps as a pass over a new batch takes."""
        run.log("improvement", xi)
        scale = 1.0 if xi >= 0 else self.negative_scale
        if abs(xi) <= self.dead_zone or not scale:
            return
        groups = []
        for group in self._previous:
            rows = [row.scaled(scale) for row in with_coefficients(group.rollouts, xi)]
            groups.append(group.with_rollouts([self._as_own(row, run) for row in rows]))
        steps = min(max(run.args.steps_per_generation // run.args.gradient_accumulation_steps, 1), len(groups))
        for step in range(steps):
            run.further_step(groups[step::steps], when="before")
        run.count("updates_reinforced" if xi > 0 else "updates_undone", 1)

    def _as_own(self, row: Rollout, run: Run) -> Rollout:
        """Give the rollout this plugin's loss. With a zero advantage it gets a weight of 0, so the core can skip it."""
        return row.replace(origin=run.name, objective=run.name, weight=row.weight if row.has_advantage else 0.0)
