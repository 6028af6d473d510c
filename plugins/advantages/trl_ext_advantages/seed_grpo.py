"""SEED-GRPO: update less on prompts whose sampled answers disagree."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Run, prompts
from trl_ext.rewards import marked_answer


def uncertainty(answers: Sequence[str | None], mean_logps: Sequence[float]) -> float:
    """Return the normalised semantic entropy of a group's answers.

    It is u = −Σ_c p_c ln p_c / ln G, where p_c ∝ Σ_{i ∈ c} exp(mean log π_i) over the clusters c of equal answers. A
    missing answer is a cluster of its own.
    """
    top = max(mean_logps)
    masses: defaultdict[str | int, float] = defaultdict(float)
    for i, (answer, logp) in enumerate(zip(answers, mean_logps, strict=True)):
        cluster = answer or i
        masses[cluster] += math.exp(logp - top)
    total = sum(masses.values())
    shares = [mass / total for mass in masses.values() if mass]
    semantic_entropy = -sum(p * math.log(p) for p in shares)
    return min(max(semantic_entropy / math.log(len(answers)), 0.0), 1.0)


def _has_signal(group: Group) -> bool:
    """Whether the group has answers to compare, and an advantage to scale."""
    return len(group.rollouts) > 1 and any(row.has_advantage for row in group.rollouts)


class SeedGrpo(Plugin):
    """Scales a group's advantages down by the semantic entropy of its final answers."""

    paper = "SEED-GRPO, arXiv 2505.12346"
    sourcing = "second-hand: a third party's port of the authors' code; not a verified reproduction"
    departures = ("The factor is applied after `scale_rewards`, which the authors leave off; the recipe does too.",)

    form: Literal["linear", "inverse", "exponential", "focal"] = "linear"
    """f(u): 1 − αu, the paper's best; 1 / (1 + αu), the released code's; exp(−αu); or (1 − u)^γ."""
    alpha: float | None = Field(None, gt=0)
    """α. By default 0.02, or 0.0417 for `inverse`. The defaults change an advantage by at most 4%."""
    gamma: float = Field(2.0, gt=0)
    """γ, for `focal`."""
    answer_pattern: re.Pattern[str] | None = None
    """A regular expression whose last match is the answer. By default, what \\boxed{}, #### or <answer> marks."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("every group had zero variance, or gave the same answer in every rollout")
        return Needs(traits=("compares rows", "reweights advantages"))

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        to_scale = [i for i, group in enumerate(groups) if _has_signal(group)]
        logprobs = iter(run.logprobs([row for i in to_scale for row in groups[i].rollouts]))
        for i in to_scale:
            rows = groups[i].rollouts
            answers = [self._answer(prompts.last_turn(run, row)) for row in rows]
            if not any(answers):
                run.warn("no rollout of a group had an answer to compare. If that is common, set answer_pattern.")
            mean_logps = [fmean(row.own(next(logprobs).logps) or [0.0]) for row in rows]
            u = uncertainty(answers, mean_logps)
            groups[i] = groups[i].with_rollouts([row.scaled(self._factor(u)) for row in rows])
            run.log("uncertainty", u)
            run.count("groups_rescaled", u > 0)
        return groups

    def _answer(self, text: str) -> str | None:
        if self.answer_pattern is None:
            return marked_answer(text)
        matches = list(self.answer_pattern.finditer(text))
        return matches[-1].group().strip() if matches else None

    def _factor(self, u: float) -> float:
        """Return f(u), which multiplies the group's advantages."""
        alpha = self.alpha or (0.0417 if self.form == "inverse" else 0.02)
        if self.form == "linear":
            return max(1 - alpha * u, 0.0)
        if self.form == "inverse":
            return 1 / (1 + alpha * u)
        if self.form == "exponential":
            return math.exp(-alpha * u)
        return math.pow(1 - u, self.gamma)
