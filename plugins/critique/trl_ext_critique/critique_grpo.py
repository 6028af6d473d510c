"""Critique-GRPO: the policy rewrites its answers after a critique, and one rewrite per group is trained on."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Request, Rollout, Run, Surrogate, Tokens
from trl_ext.rewards import gold_answer
from trl_ext_critique.templates import REFINEMENT, check_template, refinement_prompt, verdict


def best_refinement(scores: Sequence[float], correct: Sequence[bool]) -> int:
    """The first that is correct, or else the first with the highest score."""
    return correct.index(True) if True in correct else scores.index(max(scores))


def shaped_loss(logps: Tensor, advantages: Tensor, gamma: float) -> Surrogate:
    """−A · p / (p + γ), unclipped. That ratio is sigmoid(log p − log γ), whose gradient is largest at p = γ."""
    return Surrogate(torch.nn.functional.logsigmoid(logps - math.log(gamma)), advantages)


class Critique(Plugin):
    """Has the policy rewrite each answer after a critique, and trains on the best rewrite as a first attempt."""

    paper = "Critique-GRPO, arXiv 2506.03106"
    sourcing = "authors' code, which does not run as released, so its evident intent; loss matches their outputs"
    departures = (
        "The request to rewrite is our own wording, and keeps the prompt's system message and earlier turns.",
        "The other rows keep the loss_type's clipping, which the authors switch off; the recipe does the same as they.",
        "Only the two template critiques are available, not those written by another model.",
    )

    critique_type: Literal["simple", "simple_gt"] = "simple_gt"
    """`simple` says whether the attempt was correct. `simple_gt` also gives the final answer, from `answer`."""
    gamma: float = Field(0.1, gt=0)
    """γ in the rewrite's loss, −A · p / (p + γ)."""
    template: Annotated[str, AfterValidator(check_template)] = REFINEMENT
    """The request to rewrite, with {question}, {response} and {critique}."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("the correctness reward could score no rollout, or no rewrite")
        return Needs(
            columns=("answer",) if self.critique_type == "simple_gt" else (),
            generation="one rewrite of every rollout, which doubles generation",
            token_scope="row",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        attempts = [[r for r in group.rollouts if r.fresh and r.correct is not None] for group in groups]
        critiques = [[self._critique(g, r) for r in rows] for g, rows in zip(groups, attempts, strict=True)]
        requests = [
            Request(refinement_prompt(self.template, group.prompt, attempt.text, critique))
            for group, rows, texts in zip(groups, attempts, critiques, strict=True)
            for attempt, critique in zip(rows, texts, strict=True)
        ]
        generated = iter(run.generate(requests))
        # Back under the original prompt before anything else happens, so the critique is never trained on.
        rewrites = [
            group.with_rollouts(
                [
                    next(generated).replace(prompt_ids=attempt.prompt_ids, objective=run.name, meta={"critique": text})
                    for attempt, text in zip(rows, texts, strict=True)
                ]
            )
            for group, rows, texts in zip(groups, attempts, critiques, strict=True)
        ]
        return [self._inject(group, scored, run) for group, scored in zip(groups, run.score(rewrites), strict=True)]

    def objective(self, tokens: Tokens) -> Surrogate:
        return shaped_loss(tokens.logps, tokens.advantages, self.gamma)

    def _critique(self, group: Group, attempt: Rollout) -> str:
        answer = gold_answer(group.row["answer"]) if self.critique_type == "simple_gt" else None
        return verdict(bool(attempt.correct), answer)

    def _inject(self, group: Group, rewrites: Group, run: Run) -> Group:
        """Put the best rewrite in place of the group's first fresh row, whatever that row scored."""
        usable = [rewrite for rewrite in rewrites.rollouts if rewrite.reward is not None]
        run.count("rows_replaced", bool(usable))
        if not usable:
            return group
        best = usable[best_refinement([r.reward or 0.0 for r in usable], [bool(r.correct) for r in usable])]
        run.log("rewrite_accuracy", sum(bool(rewrite.correct) for rewrite in usable) / len(usable))
        run.count("groups_rescued", bool(best.correct) and not any(rollout.correct for rollout in group.rollouts))
        first = next(i for i, rollout in enumerate(group.rollouts) if rollout.fresh)
        return group.with_rollouts([*group.rollouts[:first], best, *group.rollouts[first + 1 :]])
