"""EDGE-GRPO's guided error correction."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from trl_ext import Group, Needs, Plugin, Request, Rollout, Run, prompts
from trl_ext.rewards import gold_answer

BRANCHES = ("reflect", "inject", "replace")


class EdgeCorrection(Plugin):
    """Has each wrong response reflect and go on, or gives it the answer, or replaces it with the solution."""

    paper = "EDGE-GRPO, arXiv 2507.21848"
    sourcing = "authors' code"
    departures = (
        "A response is wrong when the correctness reward says so; the authors ask for the maximum of the total reward.",
        "Responses keep their token ids and end with an end token. The authors' code loses both, by accident.",
        "The interjection is our own wording, and no batch is skipped for the length of its prompts.",
    )

    reflect: float = Field(0.5, ge=0)
    """The chance that a wrong response gets the interjection, and the policy goes on from there."""
    inject: float = Field(0.25, ge=0)
    """The chance that it gets the interjection and then the answer."""
    replace: float = Field(0.25, ge=0)
    """The chance that the `solution` column takes its place. A row without one gets the answer instead."""
    max_tokens: int = Field(256, ge=1)
    """The most tokens after the interjection. An edited response may exceed max_completion_length."""
    interjection: str = Field("\nWait, there is a mistake in this. ", min_length=1)
    """What follows the wrong response."""
    answer_template: Annotated[str, prompts.fields("answer")] = "The right answer is \\boxed{{{answer}}}"
    """How `inject` states the answer. It must be in a form that the reward reads."""

    @model_validator(mode="after")
    def _chances_add_up(self) -> Self:
        if not math.isclose(total := self.reflect + self.inject + self.replace, 1):
            raise ValueError(f"reflect, inject and replace must add up to 1, not {total:g}")
        return self

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no response was wrong")
        return Needs(
            columns=("answer",) * bool(self.inject) + ("solution",) * bool(self.replace),
            cost=f"up to {self.max_tokens} more tokens of some wrong responses" if self.reflect else "",
            # These need the wrong responses.
            after=("arpo", "critique", "golf", "luffy", "reflect-retry", "rltf", "tempsamp"),
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        wrong = [(i, row) for i, group in enumerate(groups) for row in group.fresh if row.correct is False]
        drawn = run.rng.choice(BRANCHES, len(wrong), p=[self.reflect, self.inject, self.replace]).tolist()
        reflecting = [pair for pair, branch in zip(wrong, drawn, strict=True) if branch == "reflect"]
        starts = [self._extended(groups[i], row, "", run).completion_ids for i, row in reflecting]
        requests = [
            Request(groups[i].prompt, ids, self.max_tokens) for (i, _), ids in zip(reflecting, starts, strict=True)
        ]
        continued = iter(run.generate(requests))
        for (i, row), branch in zip(wrong, drawn, strict=True):
            group = groups[i]
            if branch == "reflect":
                edited = _masked_as(row, next(continued))
            elif branch == "replace" and (solutions := run.solutions(group, "solution", 1)):
                edited = solutions[0]
            elif answer := gold_answer(group.row.get("answer")):
                stated = self.answer_template.format(answer=answer)
                branch, edited = "inject", _masked_as(row, self._extended(group, row, stated, run))
            else:
                continue
            groups[i] = group.replacing([row], [edited.replace(meta={"branch": branch})])
            run.count(f"rows_by_{branch}", 1)
        return groups

    def _extended(self, group: Group, row: Rollout, ending: str, run: Run) -> Rollout:
        """The response without its end token, the interjection, and any ending."""
        prefix = row.completion_ids[: len(row.completion_ids) - row.finished]
        return run.rollout_from_text(group.prompt, self.interjection + ending, bool(ending), prefix)


def _masked_as(original: Rollout, edited: Rollout) -> Rollout:
    """Tokens that the policy did not write, such as a tool's output, stay out of the loss."""
    if all(original.mask) or not any(original.mask) or not any(edited.mask):
        return edited
    kept = original.mask[: len(original.mask) - original.finished]
    return edited.replace(mask=kept + edited.mask[len(kept) :])
