"""What all critics share: the verdict that they fall back on, and the count of their failures."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from trl_ext import prompts
from trl_ext.engine.run import Run
from trl_ext.errors import UsageError
from trl_ext.rewards import gold_answer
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

    @cached_property
    def fields(self) -> Mapping[str, str]:
        """Question, response, answer, solution and verdict. A missing solution is the answer, which may be empty."""
        answer = gold_answer(self.group.row.get("answer")) or ""
        verdict = "The attempt is correct." if self.rollout.correct else "The attempt is wrong."
        return {
            "question": prompts.question_of(self.group.prompt),
            "response": self.rollout.text,
            "answer": answer,
            "solution": next(iter(self.group.texts("solution") or self.group.texts("answer")), ""),
            "verdict": f"{verdict} The right final answer is {answer}." if self.reveal and answer else verdict,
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
        """One for each attempt. One that is not reviewed, or whose review fails, gets the plain verdict."""
        due = [attempt for attempt in attempts if _is_due(attempt)]
        reviews = [_cleaned(review) for review in self.review(due, run)] if due else []
        if len(reviews) != len(due):
            raise ValueError(f"the critic gave {len(reviews)} reviews for {len(due)} attempts")
        failures = [review for review in reviews if isinstance(review, Exception)]
        if reviews:
            run.log("critic_failures", len(failures), total=True)
            self._bad_rounds = self._bad_rounds + 1 if 2 * len(failures) > len(reviews) else 0
        if failures and self._bad_rounds >= self.patience:
            raise UsageError(
                f"the critic keeps failing: {len(failures)} of {len(reviews)} reviews at step {run.step}, the first "
                f"with: {failures[0]}. Mend it and resume, or raise its `patience`."
            )
        if failures and not self._warned:
            run.warn(
                f"the critic failed ({failures[0]}), so a plain verdict stands in. See {run.name}/critic_failures."
            )
            self._warned = True
        written = iter(reviews)
        texts = [next(written) if _is_due(attempt) else None for attempt in attempts]
        return [t if isinstance(t, str) else a.fields["verdict"] for a, t in zip(attempts, texts, strict=True)]


class PromptedCritic(Critic):
    """A critic that is a language model."""

    request: (
        Annotated[str, prompts.fields("response", optional=("question", "answer", "solution", "verdict"))] | None
    ) = None
    """What it is asked. By default the plugin's request, or to say where the attempt goes wrong."""
    max_tokens: int = Field(default=512, ge=1)

    def _ask(self, attempt: Attempt, run: Run) -> str:
        template = self.request or attempt.request or _REQUEST + _SECRECY * (not attempt.reveal)
        return prompts.fill(run, template, **attempt.fields).rstrip()


def _is_due(attempt: Attempt) -> bool:
    return attempt.request is not None or not attempt.rollout.correct


def _cleaned(review: Any) -> Review:
    """Without a reasoning model's private thoughts."""
    if isinstance(review, Exception):
        return review
    if not isinstance(review, str):
        return TypeError(f"it gave a {type(review).__name__}, not text")
    return _THOUGHTS.sub("", review).strip() or ValueError("it gave no critique; max_tokens may be too low")
