"""What all critics share: the verdict that they fall back on, and the count of their failures."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from trl_ext import prompts
from trl_ext.errors import UsageError
from trl_ext.rewards import gold_answer
from trl_ext.run import Run
from trl_ext.types import Group, Rollout

Review = str | Exception
"""A critique, or what went wrong."""
FIELDS = ("question", "response", "answer", "solution", "verdict")

_REQUEST = (
    "A student answered this question wrongly.\n\nQuestion:\n{question}\n\nThe student's attempt:\n{response}\n\n"
    "A reference, which the student has not seen:\n{solution}\n\nIn under 200 words, say where the attempt goes wrong "
    "and what to do instead. Close with a verdict on it. "
)
_SECRECY = "Do not give the final answer away."
_THOUGHTS = re.compile(r"\A.*</think>|<think>.*\Z", re.DOTALL)


@dataclass(frozen=True)
class Attempt:
    """What a critic is shown."""

    group: Group
    rollout: Rollout
    reveal: bool
    """Whether the critique may give the final answer."""
    request: str | None = None
    """A plugin's own template for asking a language model. With one, a correct attempt is reviewed too."""
    response: str | None = None
    """The attempt as it is shown. By default the rollout's text."""

    def transcribed(self, run: Run) -> "Attempt":
        """With an episode's `prompts.transcript` as its response. `critiques` and `revisions` see to this."""
        if self.response is not None or self.rollout.episode is None:
            return self
        return replace(self, response=prompts.transcript(run, self.group, self.rollout))

    @cached_property
    def fields(self) -> Mapping[str, str]:
        """Question, response, answer, solution and verdict. A missing solution is the answer, which may be empty."""
        answer = gold_answer(self.group.row.get("answer")) or ""
        solutions = self.group.texts("solution") or self.group.texts("answer")
        verdict = "The attempt is correct." if self.rollout.correct else "The attempt is wrong."
        if self.reveal and answer:
            verdict += f" The right final answer is {answer}."
        return {
            "question": prompts.question_of(self.group.prompt),
            "response": self.rollout.text if self.response is None else self.response,
            "answer": answer,
            "solution": solutions[0] if solutions else "",
            "verdict": verdict,
        }


class Critic(BaseModel, ABC):
    """Subclass it, and implement `review`, for a source of your own."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    patience: int = Field(default=3, ge=1)
    """The run stops once more than half of the reviews have failed, this many times in a row."""

    _bad_rounds: int = PrivateAttr(0)
    _warned: bool = PrivateAttr(False)

    @abstractmethod
    def review(self, attempts: Sequence[Attempt], run: Run) -> Sequence[Review]:
        """For each attempt, a critique or what went wrong. It runs on all ranks: use `run.once`."""

    def check(self, run: Run) -> None:
        """Refuse what cannot work, before any weights load."""

    def critiques(self, attempts: Sequence[Attempt], run: Run) -> list[str]:
        """A critique of each attempt. One that is not reviewed, or whose review fails, gets the plain verdict."""
        critiques = [attempt.fields["verdict"] for attempt in attempts]
        due = [i for i, attempt in enumerate(attempts) if _is_due(attempt)]
        if not due:
            return critiques
        reviews = [_cleaned(review) for review in self.review([attempts[i].transcribed(run) for i in due], run)]
        if len(reviews) != len(due):
            raise ValueError(f"the critic gave {len(reviews)} reviews for {len(due)} attempts")
        self._report_failures(reviews, run)
        for i, review in zip(due, reviews, strict=True):
            if isinstance(review, str):
                critiques[i] = review
        return critiques

    def _report_failures(self, reviews: Sequence[Review], run: Run) -> None:
        """Log the failed reviews, warn of the first, and stop the run when `patience` is used up."""
        failures = [review for review in reviews if isinstance(review, Exception)]
        run.log("critic_failures", len(failures), total=True)
        if 2 * len(failures) > len(reviews):
            self._bad_rounds += 1
        else:
            self._bad_rounds = 0
        if self._bad_rounds >= self.patience:
            raise UsageError(
                f"the critic keeps failing: {len(failures)} of {len(reviews)} reviews at step {run.step}, the first "
                f"with: {failures[0]}. Mend it and resume, or raise its `patience`."
            )
        if failures and not self._warned:
            run.warn(
                f"the critic failed ({failures[0]}), so a plain verdict stands in. See {run.name}/critic_failures."
            )
            self._warned = True


class PromptedCritic(Critic):
    """A critic that is a language model."""

    request: (
        Annotated[str, prompts.fields("response", optional=("question", "answer", "solution", "verdict"))] | None
    ) = None
    """What it is asked. By default the plugin's request, or to say where the attempt goes wrong."""
    max_tokens: int = Field(default=512, ge=1)

    def _ask(self, attempt: Attempt, run: Run) -> str:
        """The text that asks the model for a critique of this attempt."""
        default = _REQUEST if attempt.reveal else _REQUEST + _SECRECY
        template = self.request or attempt.request or default
        return prompts.fill(run, template, **attempt.fields).rstrip()


def _is_due(attempt: Attempt) -> bool:
    """Whether an attempt is reviewed: if it is not correct, or if the plugin has a request of its own."""
    return attempt.request is not None or not attempt.rollout.correct


def _cleaned(review: Any) -> Review:
    """What a critic gave, as text without a reasoning model's private thoughts, or as an error."""
    if isinstance(review, Exception):
        return review
    if not isinstance(review, str):
        return TypeError(f"it gave a {type(review).__name__}, not text")
    critique = _THOUGHTS.sub("", review).strip()
    if not critique:
        return ValueError("it gave no critique; max_tokens may be too low")
    return critique
