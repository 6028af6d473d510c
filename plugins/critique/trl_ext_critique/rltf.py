"""RLTF: a second turn after text feedback, turned into better first turns."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Rollout, Run, Tokens, prompts
from trl_ext.critics import REVISION, AnyCritic, Attempt, PolicyCritic, RevisionTemplate, revisions

_FEEDBACK = "{question}\n\nAn attempt at this question:\n{response}\n\nSay what is wrong with it, and how to do better."


def distilled_advantages(reward: float, baseline: float, logps: Sequence[float], floor: float) -> list[float]:
    """Return A^SD = r¹ − mean r⁰ for each token of a revision, or 0 if its log-prob is below `floor`."""
    return [reward - baseline if logp >= floor else 0.0 for logp in logps]


def unscaled_credit(group: Group) -> Group:
    """Undo the standardisation of a group's advantages, if its rewards differ mainly by the credit for revisions.

    In such a group, standardising cancels γ: one of four wrong answers would get the advantage of a right answer, just
    because its revision was lucky.
    """
    rows = [row for row in group.rollouts if row.reward is not None]
    if len(rows) < 2:
        return group
    credits = [row.meta.get("revision_credit", 0.0) for row in rows]
    own_rewards = [total - credit for total, credit in zip(group.total_rewards, credits, strict=True)]
    return_spread = stdev(group.total_rewards)
    advantage_spread = stdev(row.mean_advantage for row in rows)
    if stdev(credits) <= stdev(own_rewards) or advantage_spread <= return_spread:
        return group
    return group.with_rollouts([row.scaled(return_spread / advantage_spread) for row in group.rollouts])


class Rltf(Plugin):
    """Retries wrong answers after a critique, trains on both turns, and distils the revision or the critique."""

    paper = "RLTF, arXiv 2602.02482"
    sourcing = "authors' code; the paper's formulas are known only second-hand"
    departures = (
        "The default critic is the policy itself. The authors' is a frozen 235B model.",
        "The requests are our own wording. All rollouts keep the loss_type's clipping, which has no effect with one "
        "update per batch.",
    )

    mode: Literal["self_distillation", "feedback_modelling"] = "self_distillation"
    """Train on each revision as a first answer, or learn to write the critiques."""
    critic: AnyCritic = PolicyCritic()
    """Writes the critiques. It sees the answer, and is told not to give it away."""
    coefficient: float = Field(0.1, gt=0)
    """α or λ: the loss weight of the distilled revisions, or of the critiques."""
    ramp: bool = False
    """Raise `coefficient` linearly from 0 over the run, as the authors do on maths."""
    gamma: float = Field(0.1, ge=0)
    """The fraction of a revision's reward that is credited to the first turn."""
    min_logp: float = Field(-5.0, lt=0)
    """A distilled token gets no gradient if its log-prob under the original prompt is below this."""
    template: RevisionTemplate = REVISION
    """The request to revise, with {question}, {response} and {critique}."""
    feedback_template: Annotated[str, prompts.fields("response", optional=("question",))] = _FEEDBACK
    """The prompt under which critiques are learnt, with {question} and {response}."""

    def setup(self, run: Run) -> Needs:
        self.critic.check(run)
        run.explain_idle("no first answer was wrong")
        is_scaled = run.args.scale_rewards != "none"
        traits = ["retries or replaces rows"]
        if self.mode == "feedback_modelling":
            traits.append("gives rows their own loss")
        return Needs(
            traits=tuple(traits),
            unused_hooks=() if self.gamma > 0 and is_scaled else ("shape_advantages",),
            unused_beside={
                "estimate_advantages": "shape_advantages",  # only the default estimator divides by the std
                "ranks rewards": "shape_advantages",  # a rank no longer shows the revision's credit
            },
            verdicts=True,
            cost="one revision of each wrong answer, which is trained on",
            token_scope="row",
            total_reward=self.gamma > 0,
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        attempts = []
        for group in groups:
            wrong = [row for row in group.fresh if row.correct is False]
            attempts.append([Attempt(group, row, reveal=False).transcribed(run) for row in wrong])
        revised = revisions(attempts, self.critic, self.template, run)

        first_turns, second_turns = [], []
        pairs: list[tuple[Attempt, Rollout]] = []
        for group, own_attempts, own_revisions in zip(groups, attempts, revised, strict=True):
            credited = []
            for attempt, revision in zip(own_attempts, own_revisions, strict=True):
                pairs.append((attempt, revision))
                credited.append(self._add_revision_credit(attempt.rollout, revision))
                run.log("revision_accuracy", bool(revision.correct))
            first_turns.append(group.replacing([attempt.rollout for attempt in own_attempts], credited))
            second_turns.append(group.sibling(own_revisions))

        extra = (
            self._distillation_rollouts(pairs, run)
            if self.mode == "self_distillation"
            else self._critique_rollouts(pairs, run)
        )
        weight = self.coefficient * run.progress if self.ramp else self.coefficient
        run.count("rows_added", len(pairs) + len(extra))
        return first_turns + second_turns + [group.sibling([row.replace(weight=weight)]) for group, row in extra]

    def shape_advantages(self, groups: list[Group]) -> list[Group]:
        return [unscaled_credit(group) if group.drawn else group for group in groups]

    def objective(self, tokens: Tokens) -> Tensor:
        return -tokens.logps

    def _add_revision_credit(self, first: Rollout, revision: Rollout) -> Rollout:
        """Give the first turn the return r⁰ + γ · r¹ as its reward."""
        credit = self.gamma * (revision.reward or 0.0)
        return first.replace(reward=(first.reward or 0.0) + credit, meta={**first.meta, "revision_credit": credit})

    def _distillation_rollouts(self, pairs: Sequence[tuple[Attempt, Rollout]], run: Run) -> list[tuple[Group, Rollout]]:
        """Build the self-distillation rollouts: each revision as a first answer to its group's prompt."""
        rows = [(attempt.group, row.under(attempt.rollout)) for attempt, row in pairs if row.reward is not None]
        result = []
        for (group, row), own in zip(rows, run.logprobs([row for _, row in rows]), strict=True):
            baseline = fmean(first.reward for first in group.drawn if first.reward is not None)
            advantages = distilled_advantages(row.reward or 0.0, baseline, own.logps, self.min_logp)
            result.append((group, row.replace(advantage=advantages)))
        return result

    def _critique_rollouts(self, pairs: Sequence[tuple[Attempt, Rollout]], run: Run) -> list[tuple[Group, Rollout]]:
        """Build the feedback-modelling rollouts: each critique as a supervised target, after a request to write it."""
        result = []
        for attempt, row in pairs:
            if row.meta["critique"] == attempt.fields["verdict"]:  # the critic failed, so there is nothing to learn
                continue
            asked = prompts.fill(run, self.feedback_template, **attempt.fields)
            target = run.rollout_from_text(prompts.with_question(attempt.group.prompt, asked), row.meta["critique"])
            if target.finished:
                result.append((attempt.group, target.replace(advantage=1.0, objective=run.name)))
        return result
