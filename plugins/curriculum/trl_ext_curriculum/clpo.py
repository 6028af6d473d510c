"""CLPO: the policy rewrites its hard problems more plainly, and its medium ones in other words."""

import re
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trl_ext import Group, Needs, Plugin, Request, Run, prompts
from trl_ext.rewards import gold_answer

_RULES = (
    "Keep the task, its constraints, its answer and any instruction on the answer's format. Do not solve it, and give "
    "no hint. Reply with the new problem alone, in under 400 tokens, in a block between lines of three backticks.\n\n"
    "For example, the problem 'Sam buys a dozen eggs and breaks a third. How many are left?', whose answer is 8, could "
    "become:\n```\n{example}\n```\n\nThe problem:\n{{question}}\n\nIts answer, which must not appear: {{answer}}"
)
_PLAINER = "Rewrite a problem so that it is plainer, and spell out what it leaves implicit. " + _RULES.format(
    example="Sam buys 12 eggs. One third of these eggs break. How many of the eggs are not broken?"
)
_VARIED = "Rewrite a problem in other words and another order, at the same difficulty. " + _RULES.format(
    example="How many eggs does Sam still have, if a third of the dozen just bought have broken?"
)
_Template = Annotated[str, prompts.fields("question", optional=("answer",))]


def rewritten(text: str) -> str | None:
    """The last fenced block after any thoughts, if it has 11 to 1,999 characters."""
    blocks = re.findall(r"(?s)```(?:\w*\n)?(.*?)```", text.rpartition("</think>")[2])
    return blocks[-1].strip() if blocks and 10 < len(blocks[-1].strip()) < 2000 else None


class Clpo(Plugin):
    """Adds a rewritten problem for each hard or medium one, and trains on the groups with mixed outcomes."""

    paper = "CLPO, arXiv 2509.25004"
    sourcing = "authors' code, without its faults in picking, tokenising and trimming"
    departures = (
        "The requests are our own wording, and a reply without a fenced block is discarded.",
        "As in the authors' code, nothing checks that a rewrite is the same problem, or that it hides the answer.",
    )

    hard_up_to: float = Field(0.3, ge=0, lt=1)
    """τ_h: a problem is hard up to this accuracy, ..."""
    medium_up_to: float = Field(0.7, ge=0, lt=1)
    """τ_m: ... and medium up to this one."""
    rewrite: Literal["both", "hard", "medium"] = "both"
    """Which problems are rewritten."""
    hard_kl_weight: float = Field(0.5, ge=0)
    """λ_hard: multiplies the KL penalty on hard problems and their rewrites."""
    max_tokens: int | None = Field(None, ge=1)
    """The longest reply to a request. By default, max_completion_length."""
    hard_template: _Template = _PLAINER
    """The request for a hard problem, with {question} and {answer}."""
    medium_template: _Template = _VARIED
    """The request for a medium one."""

    @model_validator(mode="after")
    def _bounds_rise(self) -> Self:
        if self.hard_up_to > self.medium_up_to:
            raise ValueError("hard_up_to must not exceed medium_up_to")
        return self

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no rewrite was usable, and no group was dropped")
        return Needs(
            columns=("answer",),
            after=("edit_groups",),
            cost="a rewrite and a second group for each hard or medium prompt",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        own = [(group, self._level(group)) for group in groups if group.drawn]
        due = [(g, level) for g, level in own if level and self.rewrite in ("both", level) and g.texts("answer")]
        replies = run.generate([self._request(group, level, run) for group, level in due])
        texts = [rewritten(reply.text) for reply in replies]
        usable = [(self._asking(g, run.quote(t)), level) for (g, level), t in zip(due, texts, strict=True) if t]
        sampled = run.sample([group for group, _ in usable], run.args.num_generations)
        both = own + [(group, level) for group, (_, level) in zip(sampled, usable, strict=True)]
        kept = [(group, level) for group, level in both if len(set(group.verdicts)) == 2] or own
        run.count("problems_rewritten", len(usable))
        run.count("groups_dropped", len(both) - len(kept))
        run.log("rewrites_discarded", len(due) - len(usable), total=True)
        weighted = [
            g.with_rollouts([r.replace(kl_weight=r.kl_weight * self.hard_kl_weight) for r in g.rollouts])
            if level == "hard"
            else g
            for g, level in kept
        ]
        return weighted + [group for group in groups if not group.drawn]

    def _level(self, group: Group) -> str | None:
        verdicts = group.sibling(group.drawn).verdicts
        accuracy = fmean(verdicts) if verdicts else 1.0
        return "hard" if accuracy <= self.hard_up_to else "medium" if accuracy <= self.medium_up_to else None

    def _request(self, group: Group, level: str, run: Run) -> Request:
        template = self.hard_template if level == "hard" else self.medium_template
        values = {"question": prompts.question_of(group.prompt), "answer": gold_answer(group.row["answer"])}
        asked = prompts.fill(run, template, **values)
        return Request(prompts.with_question(group.prompt[-1:], asked), max_tokens=self.max_tokens)

    def _asking(self, group: Group, question: str) -> Group:
        return Group(group.prompt_id, {**group.row, "prompt": prompts.with_question(group.prompt, question)}, ())
