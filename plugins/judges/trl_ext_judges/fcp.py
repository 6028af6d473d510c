"""FCP: the policy learns to write each response given the feedback that it got, and is then asked for good feedback."""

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
    """Samples under praise, and trains on each response by likelihood under the feedback that a critic really gave."""

    paper = "Feedback-conditional policy, arXiv 2509.22638"
    sourcing = "authors' code; the paper's body was not seen"
    departures = (
        "This is the online stage. The offline one is plain SFT, and the model should have had it.",
        "The request and the default praise are our own wording. The default critic is the initial policy.",
        "A response on which the critic fails is dropped.",
        "So is one that has drifted from the initial policy by more than max_drift. The authors keep every response.",
    )

    critic: AnyCritic = Field("initial", validate_default=True)
    """Writes the feedback on every response. It sees the `answer` column."""
    praise: str = Field(_PRAISE, min_length=1)
    """c⁺: the feedback to sample under, unless the prompt begins with its own or `column` has one."""
    column: str | None = None
    """Holds each prompt's c⁺, or a list from which one is drawn for each rollout."""
    opening: str = Field("<EF>", min_length=1)
    """Stands before the feedback, as in the offline stage."""
    closing: str = Field("</EF>", min_length=1)
    """Stands between the feedback and the question."""
    template: Annotated[str, prompts.fields("response", optional=("question", "answer", "solution"))] = _REQUEST
    """The request to the critic."""
    max_drift: float | None = Field(0.5, gt=0)
    """A response is dropped if its token mean of log π − log π₀ under the praise is above this. The paper has None."""

    def setup(self, run: Run) -> Needs:
        check_judge(self.critic, run)
        run.explain_idle("the critic never gave feedback")
        conflicts = dict.fromkeys(
            _READS_ADVANTAGES, "a likelihood takes no reward or advantage, so the work of {other} is lost. Remove one."
        )
        conflicts["edit_groups"] = (
            "it trains on the drawn rows under other prompts, and {other} edits them. Remove one."
        )
        conflicts["objective"] = "it gives every row its own loss, which leaves none to {other}. Remove one."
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
            cautions={
                "keep_group": "feedback teaches in all-correct and all-wrong groups too, and {other} drops those."
            },
            cost="a critic's feedback on every rollout" + (DRIFT_COST if self.max_drift else ""),
            token_scope="row",
        )

    def shape_requests(self, requests: list[Request], group: Group, run: Run) -> list[Request]:
        if self._question(group.prompt) != prompts.question_of(group.prompt):  # it carries its own feedback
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
        """The ids of the prompt that the response was sampled under, or None if that is the group's own."""
        praise = row.meta.get("praise")
        return None if praise is None else run.tokenize(self._conditioned(group.prompt, praise, run))

    def _relabelled(self, group: Group, row: Rollout, feedback: str, run: Run) -> Rollout:
        """The response, as an answer to the question with its own feedback in front."""
        prompt_ids = run.tokenize(self._conditioned(group.prompt, feedback, run))
        moved = row.under(row.replace(prompt_ids=prompt_ids))
        return moved.replace(advantage=1.0, objective=run.name, meta={**row.meta, "feedback": feedback})

    def _question(self, prompt: Prompt) -> str:
        """x: the prompt's question, without any feedback in front."""
        question = prompts.question_of(prompt)
        if question.startswith(self.opening) and self.closing in question[len(self.opening) :]:
            return question[len(self.opening) :].partition(self.closing)[2]
        return question

    def _conditioned(self, prompt: Prompt, feedback: str, run: Run) -> Prompt:
        """[c]x. A delimiter within the feedback is blanked, so that it cannot end the feedback early."""
        for delimiter in (self.opening.strip(), self.closing.strip()):
            if delimiter:
                feedback = feedback.replace(delimiter, " ")
        text = f"{self.opening}{run.quote(feedback)}{self.closing}{self._question(prompt)}"
        return text if isinstance(prompt, str) else prompts.with_question(prompt, text)
