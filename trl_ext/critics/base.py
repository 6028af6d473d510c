"""What all critics share: what they are shown, how their replies are read, and the count of their failures.

Has the policy try again after a critique.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from trl_ext import prompts
from trl_ext.api.run import Run
from trl_ext.api.types import Group, Rollout
from trl_ext.errors import UsageError
from trl_ext.rewards import gold_answer
from trl_ext.rewards.reasoning import unclosed_marker, without_reasoning

T = TypeVar("T")
Review = str | Exception
"""A critique, or what went wrong."""
ATTEMPT_FIELDS = ("question", "response", "answer", "solution", "verdict")
CRITIQUE_TOKENS = 512
"""Room for a critique of the usual length, without any reasoning before it."""
CUT_OFF_MESSAGE = "its reply was cut off at the length limit; raise its max_tokens"

_REQUEST = (
    "A student answered this question wrongly.\n\nQuestion:\n{question}\n\nThe student's attempt:\n{response}\n\n"
    "A reference, which the student has not seen:\n{solution}\n\nIn under 200 words, say where the attempt goes wrong "
    "and what to do instead. Close with a verdict on it. "
)
_SECRECY = "Do not give the final answer away."
_VERDICTS = {True: "The attempt is correct.", False: "The attempt is wrong.", None: "The attempt was not graded."}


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
    extra: Mapping[str, str] | None = None
    """Further `fields`, for the plugin's request and for a function. They replace those of the same name."""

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
        verdict = _VERDICTS[self.rollout.correct]
        if self.reveal and answer:
            verdict += f" The right final answer is {answer}."
        return {
            "question": prompts.question_of(self.group.prompt),
            "response": self.rollout.text if self.response is None else self.response,
            "answer": answer,
            "solution": solutions[0] if solutions else "",
            "verdict": verdict,
            **(self.extra or {}),
        }


class Critic(BaseModel, ABC):
    """Subclass it, and implement `review`, for a source of your own."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    patience: int = Field(default=3, ge=1)
    """The run stops once more than half of the reviews have failed, this many times in a row."""

    _bad_rounds: dict[str | None, int] = PrivateAttr(default_factory=dict)
    """For each request, so that good replies to one do not hide failures at another."""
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
        reviews = [_cleaned(reply) for reply in self._replies([attempts[i] for i in due], run)]
        self._report_failures(reviews, attempts[due[0]].request, "a plain verdict stands in", run)
        for i, review in zip(due, reviews, strict=True):
            if isinstance(review, str):
                critiques[i] = review
        return critiques

    def rulings(self, attempts: Sequence[Attempt], read: Callable[[str, Attempt], T], run: Run) -> list[T | None]:
        """What `read` makes of the reply to each attempt, or None where there is nothing to go by.

        That is where the review fails, the reply did not finish, or `read` raises a ValueError. All count as failures.
        A function may give a number or a boolean, which `read` gets as text.
        """
        if not attempts:
            return []
        replies = self._replies(attempts, run)
        results = [_ruling(reply, attempt, read) for reply, attempt in zip(replies, attempts, strict=True)]
        self._report_failures(results, attempts[0].request, "that ruling is left out", run)
        return [None if isinstance(result, Exception) else result for result in results]

    def _replies(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        replies = list(self.review([attempt.transcribed(run) for attempt in attempts], run))
        if len(replies) != len(attempts):
            raise ValueError(f"the critic gave {len(replies)} reviews for {len(attempts)} attempts")
        return replies

    def _report_failures(self, reviews: Sequence[object], request: str | None, outcome: str, run: Run) -> None:
        """Log the failed reviews, warn of the first, and stop the run when `patience` is used up."""
        failures = [review for review in reviews if isinstance(review, Exception)]
        run.log("critic_failures", len(failures), total=True)
        if 2 * len(failures) > len(reviews):
            self._bad_rounds[request] = self._bad_rounds.get(request, 0) + 1
        else:
            self._bad_rounds[request] = 0
        if self._bad_rounds[request] >= self.patience:
            raise UsageError(
                f"the critic keeps failing: {len(failures)} of {len(reviews)} reviews at step {run.step}, the first "
                f"with: {failures[0]}. Mend it and resume, or raise its `patience`."
            )
        if failures and not self._warned:
            run.warn(f"the critic failed ({failures[0]}), so {outcome}. See {run.name}/critic_failures.")
            self._warned = True


class PromptedCritic(Critic):
    """A critic that is a language model."""

    request: (
        Annotated[str, prompts.fields("response", optional=("question", "answer", "solution", "verdict"))] | None
    ) = None
    """What it is asked. By default the plugin's request, or to say where the attempt goes wrong."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The longest reply, with its reasoning. By default each kind of critic leaves room to reason."""

    _sees_images: bool = PrivateAttr(False)

    def _ask(self, attempt: Attempt, run: Run) -> str:
        """The text that asks the model for a critique of this attempt."""
        default = _REQUEST if attempt.reveal else _REQUEST + _SECRECY
        template = self.request or attempt.request or default
        if attempt.rollout.images and "{question}" in template and not self._sees_images:
            run.warn("the critic reads the question without its images. A `policy` or `function` critic gets them.")
        return prompts.fill(run, template, **attempt.fields).rstrip()


def _is_due(attempt: Attempt) -> bool:
    """Whether an attempt is reviewed: if it is not correct, or if the plugin has a request of its own."""
    return attempt.request is not None or not attempt.rollout.correct


def _ruling(reply: Any, attempt: Attempt, read: Callable[[str, Attempt], T]) -> T | Exception:
    """What `read` makes of a reply, or what is wrong with it."""
    text = _cleaned(str(reply) if isinstance(reply, Real | np.bool_) else reply)
    if isinstance(text, Exception):
        return text
    try:
        return read(text, attempt)
    except ValueError as error:
        return ValueError(f"{error}; its reply ends {text[-80:]!r}")


def _cleaned(review: Any) -> Review:
    """What a critic gave, as text without a reasoning model's private thoughts, or as an error."""
    if isinstance(review, Exception):
        return review
    if not isinstance(review, str):
        return TypeError(f"it gave a {type(review).__name__}, not text")
    reply = review.rpartition("</think>")[2]  # a chat template may have opened reasoning that quotes other markers
    if unclosed_marker(reply):
        return ValueError("its reply ended within its reasoning")
    return without_reasoning(reply).strip() or ValueError("its reply was empty, apart from any reasoning")


RevisionTemplate = Annotated[str, prompts.fields("critique", optional=("question", "response"))]
"""The type of a plugin's option for the `template` of `revisions`."""
REVISION = (
    "{question}\n\n"
    "An earlier attempt at this question:\n{response}\n\n"
    "Feedback on that attempt:\n{critique}\n\n"
    "Write a new solution, step by step, that fixes any fault in the attempt. Do not mention the attempt or the "
    "feedback. End with the final answer, in the form that the question asks for."
)
"""A default for such an option."""


def revisions(attempts: Sequence[Sequence[Attempt]], critic: Critic, template: str, run: Run) -> list[list[Rollout]]:
    """A scored second try at each attempt, in the same nesting, under the prompt that asked for it.

    Each has its critique in `meta`. Where the run plays episodes, it is a whole episode.
    """
    flat = [attempt.transcribed(run) for part in attempts for attempt in part]
    critiques = critic.critiques(flat, run)
    requests = []
    for attempt, critique in zip(flat, critiques, strict=True):
        question = prompts.fill(run, template, **attempt.fields, critique=critique)
        requests.append(prompts.with_question(attempt.group.prompt, question))

    sampled = zip(run.sample([attempt.group for attempt in flat], 1, requests), critiques, strict=True)
    rows = iter([group.rollouts[0].replace(meta={"critique": critique}) for group, critique in sampled])
    return [[next(rows) for _ in part] for part in attempts]
