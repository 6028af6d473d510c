"""SEED-GRPO: update less on prompts whose sampled answers disagree."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from trl_ext import Group, Plugin, Rollout, Run
from trl_ext.rewards import marked_answer


def uncertainty(answers: Sequence[str | None], mean_logps: Sequence[float]) -> float:
    """The entropy of the answers' clusters, as a share of ln G. A missing answer is a cluster of its own."""
    masses, top = defaultdict[str | int, float](float), max(mean_logps)
    for i, (answer, logp) in enumerate(zip(answers, mean_logps, strict=True)):
        masses[answer or i] += math.exp(logp - top)
    shares = [mass / sum(masses.values()) for mass in masses.values() if mass]
    return min(max(-sum(p * math.log(p) for p in shares) / math.log(len(answers)), 0.0), 1.0)


class SeedGrpo(Plugin):
    """Scales a group's advantages down by the semantic entropy of its final answers."""

    paper = "SEED-GRPO, arXiv 2505.12346"
    sourcing = "second-hand: a third party's port of the authors' code; not a verified reproduction"
    departures = ("The factor is applied after `scale_rewards`, which the authors leave off; the recipe does too.",)

    form: Literal["linear", "inverse", "exponential", "focal"] = "linear"
    """f(u): 1 − αu, the paper's best; 1 / (1 + αu), the released code's; exp(−αu); or (1 − u)^γ."""
    alpha: float | None = Field(None, gt=0)
    """α: by default 0.02, or 0.0417 for `inverse`. Those change an advantage by 4% at most."""
    gamma: float = Field(2.0, gt=0)
    """γ, for `focal`."""
    answer_pattern: re.Pattern[str] | None = None
    """A regular expression whose last match is the answer. By default, what \\boxed{}, #### or <answer> marks."""

    def setup(self, run: Run) -> None:
        run.explain_idle("every group was flat, or gave one answer throughout")

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        live = [i for i, g in enumerate(groups) if len(g.rollouts) > 1 and any(r.has_advantage for r in g.rollouts)]
        results = iter(run.logprobs([row for i in live for row in groups[i].rollouts]))
        for i in live:
            rows = groups[i].rollouts
            answers = [self._answer(row) for row in rows]
            if not any(answers):
                run.warn("no rollout of a group had an answer to compare. If that is common, set answer_pattern.")
            spread = uncertainty(answers, [fmean(next(results).logps) for _ in rows])
            groups[i] = groups[i].with_rollouts([row.scaled(self._factor(spread)) for row in rows])
            run.log("uncertainty", spread)
            run.count("groups_rescaled", spread > 0)
        return groups

    def _answer(self, row: Rollout) -> str | None:
        if self.answer_pattern is None:
            return marked_answer(row.text)
        return next((match[0].strip() for match in reversed([*self.answer_pattern.finditer(row.text)])), None)

    def _factor(self, u: float) -> float:
        alpha = self.alpha or (0.0417 if self.form == "inverse" else 0.02)
        return {
            "linear": max(1 - alpha * u, 0.0),
            "inverse": 1 / (1 + alpha * u),
            "exponential": math.exp(-alpha * u),
            "focal": math.pow(1 - u, self.gamma),
        }[self.form]
