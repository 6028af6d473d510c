"""ExPO: show the policy the answer, and train on its explanation as if it had found it."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Request, Run, Tokens, prompts
from trl_ext.rewards import gold_answer

_REQUEST = "{question}\n\nThe final answer is {answer}. Give the reasoning that leads there, step by step."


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
        if "dynamic-sampling" in run.plugins:
            run.warn("prompts that dynamic-sampling drops keep their explanations, whose share of the loss then grows.")
        return Needs(
            columns=("answer",), token_scope="row", cost="one explanation for each prompt, which is trained on"
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        known = [(g, answer) for g in groups if g.drawn and (answer := gold_answer(g.row.get("answer")))]
        endings = [self.answer_template.format(answer=answer) for _, answer in known]
        limit, requests = run.args.max_completion_length, []
        for (group, answer), ending in zip(known, endings, strict=True):
            asked = prompts.fill(run, self.template, question=prompts.question_of(group.prompt), answer=answer)
            room = limit and max(limit - len(run.rollout_from_text(group.prompt, ending).completion_ids), 1)
            requests.append(Request(prompts.with_question(group.prompt, asked), max_tokens=room))
        weight = run.args.num_generations * self.coefficient * (1 - run.progress * self.anneal)
        for (group, _), ending, told in zip(known, endings, run.generate(requests), strict=True):
            explanation = told.completion_ids[: len(told.completion_ids) - told.finished]
            row = run.rollout_from_text(group.prompt, ending, prefix=explanation)
            groups.append(group.sibling([row.replace(advantage=1.0, weight=weight, kl_weight=0.0, objective=run.name)]))
        run.count("rows_added", len(known))
        return groups

    def objective(self, tokens: Tokens) -> Tensor:
        return -tokens.logps
