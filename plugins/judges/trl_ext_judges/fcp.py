"""FCP: the policy learns to generate each response given its feedback, and is then prompted with praise."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Prompt, Request, Rollout, Run, Tokens, prompts
from trl_ext.critics import AnyCritic, Attempt
from trl_ext_judges.drift import DRIFT_COST, drift_models, find_drifted
from trl_ext_judges.judging import check_judge

_REQUEST = (
    "Question:\n{question}\n\nA response:\n{response}\n\nThe right final answer, if it is known: {answer}\n\n"
    "As a reviewer, say in two or three sentences how correct, rigorous, complete and clear the response is. Do not "
    "repeat its steps, and do not state the answer."
)
_PRAISE = "The response is correct. Its reasoning is rigorous and complete, and each step is clearly explained."
_READS_ADVANTAGES = ("shape_rewards", "estimate_advantages", "shape_advantages")


class Fcp(Plugin):
    """Samples with praise in the prompt, then trains on each response with the critic's real feedback instead."""

    paper = "Feedback-conditional policy, arXiv 2509.22638"
    sourcing = "authors' code; the paper's body was not seen"
    departures = (
        "This is only the online stage. Run the offline stage, which is plain SFT, first.",
        "The request and the default praise are our own wording. The default critic is the initial policy.",
        "A response on which the critic fails is dropped.",
        "A response that has drifted from the initial policy by more than max_drift is dropped. The authors keep "
        "every response.",
    )

    critic: AnyCritic = Field("initial", validate_default=True)
    """The model that writes feedback on every response. It sees the `answer` column."""
    praise: str = Field(_PRAISE, min_length=1)
    """c⁺: the feedback to sample with, unless the prompt begins with its own or `column` supplies it."""
    column: str | None = None
    """The column with each prompt's c⁺, or a list to sample from for each rollout."""
    opening: str = Field("<EF>", min_length=1)
    """The text before the feedback. It must match the offline stage."""
    closing: str = Field("</EF>", min_length=1)
    """The text between the feedback and the question."""
    template: Annotated[str, prompts.fields("response", optional=("question", "answer", "solution"))] = _REQUEST
    """The request to the critic."""
    max_drift: float | None = Field(0.5, gt=0)
    """A response is dropped if its token mean of log π − log π₀ is above this. None follows the paper."""

    def setup(self, run: Run) -> Needs:
        check_judge(self.critic, run)
        run.explain_idle("the critic never gave feedback")
        conflicts = dict.fromkeys(
            _READS_ADVANTAGES,
            "its likelihood loss ignores rewards and advantages, so {other} would have no effect. Remove one.",
        )
        conflicts["edit_groups"] = (
            "it trains on the sampled rollouts with different prompts, and {other} edits those rollouts. Remove one."
        )
        conflicts["objective"] = (
            "it gives every rollout its own loss, so the loss of {other} would never be used. Remove one."
        )
        return Needs(
            columns=(self.column,) if self.column else (),
            models=drift_models(self.max_drift),
            traits=(
                "acts on first attempts",
                "gives rows their own loss",
                "learns without rewards",
                "learns from single rows",
            ),
            conflicts=conflicts,
            cautions={"keep_group": "it also learns from all-correct and all-wrong groups, and {other} drops those."},
            cost="a critic's feedback on every rollout" + (DRIFT_COST if self.max_drift else ""),
            token_scope="row",
        )

    def shape_requests(self, requests: list[Request], group: Group, run: Run) -> list[Request]:
        if self._question(group.prompt) != prompts.question_of(group.prompt):  # it already begins with feedback
            return requests
        choices = (group.texts(self.column) if self.column else []) or [self.praise]
        praises = [choices[i] for i in run.rng.integers(len(choices), size=len(requests))]
        return [
            replace(request, prompt=self._conditioned(request.prompt, c, run), meta={**request.meta, "praise": c})
            for request, c in zip(requests, praises, strict=True)
        ]

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        sampled = [(i, row) for i, group in enumerate(groups) for row in group.rollouts if any(row.mask)]
        contexts = [self._praised_ids(groups[i], row, run) for i, row in sampled] if self.max_drift else None
        drifted = find_drifted([row for _, row in sampled], self.max_drift, run, contexts)

        attempts, owners = [], []
        for (i, row), has_drifted in zip(sampled, drifted, strict=True):
            if not has_drifted:
                extra = {"question": self._question(groups[i].prompt)}
                attempts.append(Attempt(groups[i], row, False, self.template, extra=extra))
                owners.append(i)
        feedback = self.critic.rulings(attempts, lambda reply, _: reply, run)

        rows: list[list[Rollout]] = [[] for _ in groups]
        for i, attempt, text in zip(owners, attempts, feedback, strict=True):
            if text is not None:
                rows[i].append(self._relabelled(groups[i], attempt.rollout, text, run))
        run.count("rows_relabelled", sum(map(len, rows)))
        return [group.with_rollouts(own) for group, own in zip(groups, rows, strict=True)]

    def objective(self, tokens: Tokens) -> Tensor:
        return -tokens.logps

    def _praised_ids(self, group: Group, row: Rollout, run: Run) -> list[int] | None:
        """Return the ids of the prompt that the response was sampled from, or None if that is the group's own."""
        praise = row.meta.get("praise")
        return None if praise is None else run.tokenize(self._conditioned(group.prompt, praise, run))

    def _relabelled(self, group: Group, row: Rollout, feedback: str, run: Run) -> Rollout:
        """Return the response with a new prompt: its feedback, followed by the question."""
        prompt_ids = run.tokenize(self._conditioned(group.prompt, feedback, run))
        moved = row.under(row.replace(prompt_ids=prompt_ids))
        return moved.replace(advantage=1.0, objective=run.name, meta={**row.meta, "feedback": feedback})

    def _question(self, prompt: Prompt) -> str:
        """Return x: the prompt's question, without any feedback in front."""
        question = prompts.question_of(prompt)
        if question.startswith(self.opening) and self.closing in question[len(self.opening) :]:
            return question[len(self.opening) :].partition(self.closing)[2]
        return question

    def _conditioned(self, prompt: Prompt, feedback: str, run: Run) -> Prompt:
        """Put the feedback before the question. Delimiters inside the feedback are removed, so it cannot end early."""
        for delimiter in (self.opening.strip(), self.closing.strip()):
            if delimiter:
                feedback = feedback.replace(delimiter, " ")
        text = f"{self.opening}{run.quote(feedback)}{self.closing}{self._question(prompt)}"
        return text if isinstance(prompt, str) else prompts.with_question(prompt, text)
