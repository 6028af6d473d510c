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
    """Trains the policy on its own explanation of the reference answer."""

    paper = "ExPO, arXiv 2507.02834"
    sourcing = "second-hand: two third parties' notes; not a verified reproduction"
    departures = (
        "The request is our own wording. Explanations are sampled for every batch; the sources disagree on this.",
        "An explanation is normalised by loss_type, and weighs β times as much as a whole group. The paper's "
        "normalisation is not known.",
    )

    coefficient: float = Field(0.04, gt=0)
    """β: the weight of an explanation's likelihood. The paper found 0.5 worse than plain GRPO."""
    anneal: bool = False
    """Whether β decays linearly to 0 over the run."""
    template: Annotated[str, prompts.fields("answer", optional=("question",))] = _REQUEST
    """The request to explain, with {question} and {answer}."""
    answer_template: Annotated[str, prompts.fields("answer")] = "\n\nThe final answer is \\boxed{{{answer}}}"
    """The text that follows the explanation. It should state the answer in the format that the reward expects."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no sampled prompt had an answer")
        loses_rows = (
            "when {other} drops a prompt, its explanation is dropped too, unless the batch cannot be filled without it."
        )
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
                run.warn("an explanation was truncated, so it is not trained on. Raise max_completion_length.")
                continue
            reasoning = explanation.completion_ids[:-1]  # without its EOS token
            row = run.rollout_from_text(task.group.prompt, task.ending, prefix=reasoning)
            if row.finished:
                target = row.replace(advantage=1.0, weight=weight, kl_weight=0.0, objective=run.name)
                added.append(task.group.sibling([target]))
            run.count("rows_added", row.finished)
        return groups + added

    def objective(self, tokens: Tokens) -> Tensor:
        """Return −log π for each token of an explanation. β is already in the rollout's weight."""
        return -tokens.logps

    def _task(self, group: Group, run: Run) -> _Task | None:
        """Build the request to explain a group's answer. Return None if the answer is missing or too long."""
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
