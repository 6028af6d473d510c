"""ExPO: show the policy the answer, and train on its explanation as if it had found it."""

from typing import Annotated, NamedTuple

from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Request, Run, Tokens, prompts
from trl_ext.rewards import gold_answer

_REQUEST = "{question}\n\nThe final answer is {answer}. Give the reasoning that leads there, step by step."


class _Task(NamedTuple):
    """One answer to explain."""

    group: Group
    request: Request
    ending: str
    """The statement of the answer, which will follow the explanation."""


class Expo(Plugin):
    """Adds the likelihood of the policy's own explanation of the gold answer to the loss."""

    paper = "ExPO, arXiv 2507.02834"
    sourcing = "second-hand: two third parties' notes; not a verified reproduction"
    departures = (
        "The request is our own wording, and explanations are sampled at every step; the sources disagree on that.",
        "An explanation shares the normaliser of loss_type, and counts as β times a whole group. The paper's "
        "normaliser is not known.",
    )

    coefficient: float = Field(0.04, gt=0)
    """β: the weight of an explanation's likelihood. The paper found 0.5 worse than plain GRPO."""
    anneal: bool = False
    """Lower β in a line to 0 over the run."""
    template: Annotated[str, prompts.fields("answer", optional=("question",))] = _REQUEST
    """The request to explain, with {question} and {answer}."""
    answer_template: Annotated[str, prompts.fields("answer")] = "\n\nThe final answer is \\boxed{{{answer}}}"
    """What follows the explanation. It should be in the form that the reward reads."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no prompt that was drawn had an answer")
        loses_rows = "a prompt that {other} drops loses its explanation too, unless the batch cannot be filled."
        return Needs(
            columns=("answer",),
            token_scope="row",
            traits=("gives rows their own loss", "writes single-turn answers"),
            cautions={"keep_group": loses_rows},
            cost="one explanation for each prompt, which is trained on",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        possible = [self._task(group, run) for group in groups if group.drawn]
        tasks = [task for task in possible if task is not None]
        explanations = run.generate([task.request for task in tasks])
        weight = run.args.num_generations * self.coefficient
        if self.anneal:
            weight *= 1 - run.progress

        added = []
        for task, explanation in zip(tasks, explanations, strict=True):
            run.log("explanations_cut", not explanation.finished, total=True)
            if not explanation.finished:
                run.explain_idle("no explanation ended within max_completion_length")
                run.warn("an explanation that does not end in time is not trained on. Raise max_completion_length.")
                continue
            reasoning = explanation.completion_ids[:-1]  # without its end token
            row = run.rollout_from_text(task.group.prompt, task.ending, prefix=reasoning)
            if row.finished:
                target = row.replace(advantage=1.0, weight=weight, kl_weight=0.0, objective=run.name)
                added.append(task.group.sibling([target]))
            run.count("rows_added", row.finished)
        return groups + added

    def objective(self, tokens: Tokens) -> Tensor:
        """−log π on each token of an explanation. β is in the row's weight."""
        return -tokens.logps

    def _task(self, group: Group, run: Run) -> _Task | None:
        """The task of explaining a group's answer. None if it has no answer, or none that fits."""
        answer = gold_answer(group.row.get("answer"))
        if not answer:
            return None
        ending = self.answer_template.format(answer=answer)
        alone = run.rollout_from_text(group.prompt, ending)
        if not alone.finished:
            return None
        limit = run.args.max_completion_length
        room = max(limit - len(alone.completion_ids), 1) if limit else None
        asked = prompts.fill(run, self.template, question=prompts.question_of(group.prompt), answer=answer)
        return _Task(group, Request(prompts.with_question(group.prompt, asked), max_tokens=room), ending)
