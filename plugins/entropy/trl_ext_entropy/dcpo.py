"""DCPO: steer entropy towards a target, by imitating correct completions as a hotter or colder policy would."""

from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Remedy, Run


def strength(entropy: float, target: float, cap: float, success_rate: float) -> float:
    """Return α = d / (d + p), where d is the capped distance from the target, or 0 if the success rate p is 0."""
    distance = min(abs(target - entropy), cap)
    return distance / (distance + success_rate) if success_rate else 0.0


def mixed_advantages(advantage: ArrayLike, alpha: float, logps: ArrayLike, tempered: ArrayLike) -> NDArray[np.float64]:
    """Return (1 − α) · A + α · π_T / π for the tokens of a correct completion."""
    ratio: NDArray[np.float64] = np.exp(np.subtract(tempered, logps))
    return (1 - alpha) * np.asarray(advantage, dtype=np.float64) + alpha * ratio


class Dcpo(Plugin):
    """Holds entropy near a target, with a small term on correct completions that needs no extra sampling."""

    paper = "Distribution-Centric Policy Optimization, arXiv 2601.12730"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "The entropy estimate comes from the log-probs at generation, not from those during the updates, and is "
        "saved in checkpoints.",
        "The correctness reward decides success, and a batch without a success gets no regulariser instead of NaN.",
        "The virtual temperatures multiply the sampling temperature, which the authors keep at 1.",
    )
    remedies = (Remedy("entropy-collapse", needs="a target for the entropy"),)

    target_entropy: float = Field(0.5, ge=0)
    """H₀, as the mean of −log π over sampled tokens. The paper's best result used 0.25."""
    hot: float = Field(1.2, gt=1)
    """The virtual temperature while entropy is at or below the target."""
    cold: float = Field(0.8, gt=0, lt=1)
    """The virtual temperature while entropy is above the target."""
    max_distance: float = Field(0.1, gt=0)
    """The cap on |H₀ − H|, which limits the term's strength."""

    _entropy: float = PrivateAttr(0.0)

    def setup(self, run: Run) -> Needs:
        self._entropy = 0.0
        run.explain_idle("no rollout was correct")
        loses_groups = "it also learns from all-correct groups, and {other} drops them."
        return Needs(
            verdicts=True,
            traits=("acts on first attempts", "reweights advantages"),
            cautions={"keep_group": loses_groups, "drops flat groups": loses_groups},
            cost="a forward pass over the correct rollouts, at another temperature",
        )

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        verdicts = [verdict for group in run.drawn for verdict in group.verdicts]
        correct = [row for group in groups for row in group.fresh if row.correct]
        success_rate = sum(verdicts) / max(len(verdicts), 1)
        alpha = strength(self._entropy, self.target_entropy, self.max_distance, success_rate)
        factor = self.hot if self._entropy <= self.target_entropy else self.cold
        run.log("alpha", alpha)
        run.log("temperature", factor)
        run.count("rows_regularised", len(correct) if alpha else 0)
        if not alpha:
            return groups

        plain = iter(run.logprobs(correct))
        tempered = iter(run.logprobs(correct, factor * run.args.temperature))
        shaped = []
        for group in groups:
            rows = []
            for row in group.rollouts:
                if row.fresh and row.correct:
                    advantage = mixed_advantages(row.advantage or 0.0, alpha, next(plain).logps, next(tempered).logps)
                    rows.append(row.replace(advantage=advantage))
                else:
                    rows.append(row.scaled(1 - alpha))
            shaped.append(group.with_rollouts(rows))
        return shaped

    def end_step(self, drawn: list[Group], run: Run) -> None:
        """Estimate H for the next batch, as the mean of −log π over this one's sampled tokens."""
        rows = [row for group in drawn for row in group.rollouts]
        surprises = []
        for row, policy in zip(rows, run.logprobs(rows), strict=True):
            surprises += [-logp for logp, counts in zip(policy.logps, row.mask, strict=True) if counts]
        if surprises:
            self._entropy = fmean(surprises)
        run.log("entropy", self._entropy)

    def state_dict(self) -> float:
        return self._entropy

    def load_state_dict(self, state: float) -> None:
        self._entropy = state
