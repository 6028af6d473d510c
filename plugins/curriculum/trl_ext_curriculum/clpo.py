"""CLPO: the policy rewrites its hard problems more plainly, and its medium ones in other words."""

import re
from statistics import fmean
from typing import Annotated, Literal, NamedTuple, Self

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


class _Problem(NamedTuple):
    """A group, and how hard the policy found its original problem."""

    group: Group
    level: Literal["hard", "medium", "easy"]


def rewritten(text: str) -> str | None:
    """Return the last fenced block after any reasoning, or None unless it has 11 to 1,999 characters."""
    after_thoughts = text.rpartition("</think>")[2]
    blocks: list[str] = re.findall(r"(?s)```(?:\w*\n)?(.*?)```", after_thoughts)
    if not blocks:
        return None
    problem = blocks[-1].strip()
    return problem if 10 < len(problem) < 2000 else None


class Clpo(Plugin):
    """Adds a rewritten problem for each hard or medium one, and trains on the groups with mixed outcomes."""

    paper = "CLPO, arXiv 2509.25004"
    sourcing = "authors' code, without its faults in picking, tokenising and trimming"
    departures = (
        "The requests are our own wording, and a reply without a fenced block is discarded.",
        "As in the authors' code, nothing checks that a rewrite is the same problem, or that it hides the answer.",
    )

    hard_up_to: float = Field(0.3, ge=0, lt=1)
    """τ_h: a problem is hard if its accuracy is at most this."""
    medium_up_to: float = Field(0.7, ge=0, lt=1)
    """τ_m: a problem that is not hard is medium if its accuracy is at most this."""
    rewrite: Literal["both", "hard", "medium"] = "both"
    """Which problems are rewritten."""
    hard_kl_weight: float = Field(0.5, ge=0)
    """λ_hard: multiplies the KL penalty on hard problems and their rewrites."""
    max_tokens: int | None = Field(None, ge=1)
    """The longest reply to a request. By default, max_completion_length."""
    hard_template: _Template = _PLAINER
    """The request for a hard problem, with {question} and {answer}."""
    medium_template: _Template = _VARIED
    """The request for a medium problem, with {question} and {answer}."""

    @model_validator(mode="after")
    def _bounds_rise(self) -> Self:
        if self.hard_up_to > self.medium_up_to:
            raise ValueError("hard_up_to must not exceed medium_up_to")
        return self

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no rewrite was usable, and no group was dropped")
        return Needs(
            verdicts=True,
            columns=("answer",),
            traits=("drops flat groups",),
            after=("edit_groups",),
            cost="a rewrite and a second group for each hard or medium prompt",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        originals = [self._classify(group) for group in groups if group.drawn]
        rewrites = self._rewrites([problem for problem in originals if self._needs_rewrite(problem)], run)
        mixed = [problem for problem in originals + rewrites if len(set(problem.group.verdicts)) == 2]
        kept = mixed or originals
        run.count("problems_rewritten", len(rewrites))
        run.count("groups_dropped", len(originals) + len(rewrites) - len(kept))
        return [self._with_kl_weight(problem) for problem in kept] + [group for group in groups if not group.drawn]

    def _classify(self, group: Group) -> _Problem:
        """Classify a problem as hard, medium or easy, by the accuracy of the policy's own rollouts."""
        verdicts = [row.correct for row in group.drawn if row.correct is not None]
        accuracy = fmean(verdicts) if verdicts else 1.0
        if accuracy <= self.hard_up_to:
            return _Problem(group, "hard")
        if accuracy <= self.medium_up_to:
            return _Problem(group, "medium")
        return _Problem(group, "easy")

    def _needs_rewrite(self, problem: _Problem) -> bool:
        if problem.level == "easy" or not problem.group.texts("answer"):
            return False
        if not prompts.question_of(problem.group.prompt):  # an environment or an image states the whole task
            return False
        return self.rewrite in ("both", problem.level)

    def _rewrites(self, problems: list[_Problem], run: Run) -> list[_Problem]:
        """Have the policy rewrite each problem, and sample a group for each rewrite that is usable."""
        replies = run.generate([self._request(problem.group, problem.level, run) for problem in problems])
        usable = []
        for problem, reply in zip(problems, replies, strict=True):
            question = rewritten(reply.text) if reply.finished else None  # a truncated reply may hold a draft
            if question:
                usable.append(_Problem(self._with_question(problem.group, run.quote(question)), problem.level))
        sampled = run.sample([problem.group for problem in usable], run.args.num_generations)
        run.log("rewrites_discarded", len(problems) - len(usable), total=True)
        return [_Problem(group, problem.level) for group, problem in zip(sampled, usable, strict=True)]

    def _with_kl_weight(self, problem: _Problem) -> Group:
        """Return the problem's group, with its KL penalty multiplied by λ_hard if the problem is hard."""
        if problem.level != "hard":
            return problem.group
        rows = [row.replace(kl_weight=row.kl_weight * self.hard_kl_weight) for row in problem.group.rollouts]
        return problem.group.with_rollouts(rows)

    def _request(self, group: Group, level: str, run: Run) -> Request:
        template = self.hard_template if level == "hard" else self.medium_template
        values = {"question": prompts.question_of(group.prompt), "answer": gold_answer(group.row["answer"])}
        asked = prompts.fill(run, template, **values)
        return Request(prompts.with_question(group.prompt[-1:], asked), max_tokens=self.max_tokens)

    def _with_question(self, group: Group, question: str) -> Group:
        """Return an empty group that has the same answer and a new question."""
        prompt = prompts.with_question(group.row["prompt"], question)  # the images stay in their own column
        return Group(group.prompt_id, {**group.row, "prompt": prompt}, ())
