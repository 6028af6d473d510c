"""DCPO: steer entropy towards a target, by imitating correct completions as a hotter or colder policy would."""

from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Run


def strength(entropy: float, target: float, cap: float, success_rate: float) -> float:
    """α = d / (d + p), where d is the capped distance from the target. It is 0 when nothing succeeded."""
    distance = min(abs(target - entropy), cap)
    return distance / (distance + success_rate) if success_rate else 0.0


def mixed_advantages(advantage: ArrayLike, alpha: float, logps: ArrayLike, tempered: ArrayLike) -> NDArray[np.float64]:
    """(1 − α) · A + α · π_T / π, for the tokens of a correct completion."""
    ratio: NDArray[np.float64] = np.exp(np.subtract(tempered, logps))
    return (1 - alpha) * np.asarray(advantage, dtype=np.float64) + alpha * ratio


class Dcpo(Plugin):
    """Holds entropy near a target, with a small term on correct completions that needs no extra sampling."""

    paper = "Distribution-Centric Policy Optimization, arXiv 2601.12730"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "The entropy estimate comes from the log-probs at generation, not from those during the updates, and is saved.",
        "Success is the correctness reward's verdict, and a batch without any gets no regulariser instead of NaN.",
        "The virtual temperatures multiply the sampling temperature, which the authors keep at 1.",
    )

    target_entropy: float = Field(0.5, ge=0)
    """H₀, as the mean of −log π over sampled tokens. The paper's best result used 0.25."""
    hot: float = Field(1.2, gt=1)
    """The virtual temperature while entropy is at or below the target."""
    cold: float = Field(0.8, gt=0, lt=1)
    """The virtual temperature above it."""
    max_distance: float = Field(0.1, gt=0)
    """The cap on |H₀ − H|, which limits the term's strength."""

    _entropy: float = PrivateAttr(0.0)

    def setup(self, run: Run) -> Needs:
        self._entropy = 0.0
        for name in {"clpo", "dynamic-sampling", "nft", "vcrl"} & set(run.plugins):
            run.warn(f"all-correct groups carry its term too, and {name} drops them.")
        run.explain_idle("no rollout was correct")
        return Needs(cost="a forward pass over the correct rows, at another temperature")

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        verdicts = [verdict for group in run.drawn for verdict in group.verdicts]
        correct = [row for group in groups for row in group.fresh if row.correct]
        alpha = strength(self._entropy, self.target_entropy, self.max_distance, sum(verdicts) / max(len(verdicts), 1))
        factor = self.hot if self._entropy <= self.target_entropy else self.cold
        run.log("alpha", alpha)
        run.log("temperature", factor)
        run.count("rows_regularised", len(correct) if alpha else 0)
        if not alpha:
            return groups
        results = zip(correct, run.logprobs(correct), run.logprobs(correct, factor * run.args.temperature), strict=True)
        mixed = {
            id(row): row.replace(advantage=mixed_advantages(row.advantage or 0.0, alpha, own.logps, other.logps))
            for row, own, other in results
        }
        return [g.with_rollouts([mixed.get(id(row)) or row.scaled(1 - alpha) for row in g.rollouts]) for g in groups]

    def end_step(self, drawn: list[Group], run: Run) -> None:
        rows = [row for group in drawn for row in group.rollouts]
        results = zip(rows, run.logprobs(rows), strict=True)
        surprises = [-logp for row, own in results for logp, kept in zip(own.logps, row.mask, strict=True) if kept]
        self._entropy = fmean(surprises) if surprises else self._entropy
        run.log("entropy", self._entropy)

    def state_dict(self) -> float:
        return self._entropy

    def load_state_dict(self, state: float) -> None:
        self._entropy = state
