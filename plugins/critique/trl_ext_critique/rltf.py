"""RLTF: a second turn after text feedback, turned into better first turns."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Rollout, Run, Tokens, prompts
from trl_ext.critics import REVISION, AnyCritic, Attempt, PolicyCritic, RevisionTemplate, revisions

_FEEDBACK = "{question}\n\nAn attempt at this question:\n{response}\n\nSay what is wrong with it, and how to do better."


def distilled_advantages(reward: float, baseline: float, logps: Sequence[float], floor: float) -> list[float]:
    """The revision's reward less the first turn's mean, on the tokens that the policy could plausibly have chosen."""
    return [(reward - baseline) * (logp >= floor) for logp in logps]


class Rltf(Plugin):
    """Retries wrong answers after a critique, trains on both turns, and distils the revision or the critique."""

    paper = "RLTF, arXiv 2602.02482"
    sourcing = "authors' code; the paper's formulas are known only second-hand"
    departures = (
        "The default critic is the policy itself. The authors' is a frozen 235B model.",
        "The requests are our own wording, and all rows keep the loss_type's clipping, idle at one update a batch.",
    )

    mode: Literal["self_distillation", "feedback_modelling"] = "self_distillation"
    """Train on each revision as a first answer, or learn to write the critiques."""
    critic: AnyCritic = PolicyCritic()
    """Writes the critiques. It sees the answer, and is told not to give it away."""
    coefficient: float = Field(0.1, gt=0)
    """α or λ: the weight of the distilled or the critique rows."""
    ramp: bool = False
    """Raise that weight in a line from 0 over the run, as the authors do on maths."""
    gamma: float = Field(0.1, ge=0)
    """The share of a revision's reward that is credited to the first turn."""
    min_logp: float = Field(-5.0, lt=0)
    """Distilled tokens that are less likely than this, as a first answer, get no gradient."""
    template: RevisionTemplate = REVISION
    """The request to revise, with {question}, {response} and {critique}."""
    feedback_template: Annotated[str, prompts.fields("response", optional=("question",))] = _FEEDBACK
    """The prompt under which critiques are learnt, with {question} and {response}."""

    def setup(self, run: Run) -> Needs:
        self.critic.check(run)
        run.explain_idle("no first answer was wrong")
        return Needs(
            cost="one revision of each wrong answer, which is trained on",
            token_scope="row",
            total_reward=self.gamma > 0,
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        attempts = [[Attempt(g, row, reveal=False) for row in g.fresh if row.correct is False] for g in groups]
        revised = revisions(attempts, self.critic, self.template, run)
        pairs = [pair for part, rows in zip(attempts, revised, strict=True) for pair in zip(part, rows, strict=True)]
        extra = self._distilled(pairs, run) if self.mode == "self_distillation" else self._critiques(pairs, run)
        weight = self.coefficient * (run.progress if self.ramp else 1)
        second_turns = [group.sibling(rows) for group, rows in zip(groups, revised, strict=True)]
        for i, (part, rows) in enumerate(zip(attempts, revised, strict=True)):
            first = [attempt.rollout for attempt in part]
            returns = [(r.reward or 0.0) + self.gamma * (s.reward or 0.0) for r, s in zip(first, rows, strict=True)]
            groups[i] = groups[i].replacing(first, [r.replace(reward=x) for r, x in zip(first, returns, strict=True)])
            for row in rows:
                run.log("revision_accuracy", bool(row.correct))
        run.count("rows_added", len(pairs) + len(extra))
        return groups + second_turns + [group.sibling([row.replace(weight=weight)]) for group, row in extra]

    def objective(self, tokens: Tokens) -> Tensor:
        return -tokens.logps

    def _distilled(self, pairs: Sequence[tuple[Attempt, Rollout]], run: Run) -> list[tuple[Group, Rollout]]:
        rows = [(attempt.group, row.under(attempt.rollout)) for attempt, row in pairs if row.reward is not None]
        result = []
        for (group, row), own in zip(rows, run.logprobs([row for _, row in rows]), strict=True):
            baseline = fmean(first.reward for first in group.drawn if first.reward is not None)
            advantages = distilled_advantages(row.reward or 0.0, baseline, own.logps, self.min_logp)
            result.append((group, row.replace(advantage=advantages)))
        return result

    def _critiques(self, pairs: Sequence[tuple[Attempt, Rollout]], run: Run) -> list[tuple[Group, Rollout]]:
        result = []
        for attempt, row in pairs:
            if row.meta["critique"] == attempt.fields["verdict"]:  # the critic failed, so there is nothing to learn
                continue
            asked = prompts.fill(run, self.feedback_template, **attempt.fields)
            target = run.rollout_from_text(prompts.with_question(attempt.group.prompt, asked), row.meta["critique"])
            result.append((attempt.group, target.replace(advantage=1.0, objective=run.name)))
        return result
