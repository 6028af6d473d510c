"""SPARK: scored rollouts become judging and self-correction tasks, which are trained in extra optimiser steps."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Request, Rollout, Run, prompts
from trl_ext.rewards import exact_answer, marked_answer

T = TypeVar("T")
_POINTWISE = (
    "Question:\n{question}\n\nA proposed answer: {response}\n\n"
    "Is that answer right? Think it through, and end with yes or no in \\boxed{{}}."
)
_PAIRWISE = (
    "Question:\n{question}\n\nAnswer A: {first}\nAnswer B: {second}\n\n"
    "Which answer is better? Think it through, and end with A or B in \\boxed{{}}."
)
_REFLECTION = (
    "{question}\n\nThis earlier attempt is wrong:\n{response}\n\n"
    "Find the mistake, and solve the question again. End with the final answer, in the form that it asks for."
)


class Task(NamedTuple):
    prompt_id: int
    request: str
    label: str | None
    """The correct judgement. None for a correction task, which the run's reward functions score."""


class Spark(Plugin):
    """Trains the policy to judge its own final answers and to correct its wrong ones, in extra GRPO steps."""

    paper = "SPARK, arXiv 2509.22624"
    sourcing = "authors' code; the paper's body was not seen"
    departures = (
        "The tasks are sampled before the ordinary step instead of after it. The importance ratio corrects for that.",
        "Each kind of task has one request, in our own wording. Corrections are scored by your rewards.",
        "The queue carries over between epochs. A wrong attempt without a marked answer is shown in full instead of "
        "being dropped.",
    )

    pointwise_share: float = Field(0.3, ge=0, le=1)
    """How often a group with correct and wrong answers yields a task about one answer instead of a pair."""
    max_prompt_tokens: int = Field(8192, ge=1)
    """A task with more prompt tokens than this is skipped."""
    pointwise_template: Annotated[str, prompts.fields("response", optional=("question",))] = _POINTWISE
    """The request to judge one final answer, {response}, with yes or no."""
    pairwise_template: Annotated[str, prompts.fields("first", "second", optional=("question",))] = _PAIRWISE
    """The request to choose between the final answers {first} and {second}, with A or B."""
    reflection_template: Annotated[str, prompts.fields("response", optional=("question",))] = _REFLECTION
    """The request to correct the wrong attempt {response}."""

    _queue: list[Task] = PrivateAttr(default_factory=list)

    def setup(self, run: Run) -> Needs:
        self._queue = []
        run.explain_idle("too few rollouts were wrong, or had a marked answer, to fill a batch of tasks")
        return Needs(
            traits=("compares rows",),
            further_steps=True,
            verdicts=True,
            indexed_data=True,
            total_reward=True,
            cost="up to one extra batch and optimiser step for each ordinary one",
        )

    def end_step(self, drawn: list[Group], run: Run) -> None:
        size = run.batch_prompts
        judgements = [self._judgement(group, run) for group in drawn]
        corrections = [self._correction(group, 2 * i < len(drawn), run) for i, group in enumerate(drawn)]
        for made in (judgements, corrections):
            tasks = [task for task in made if task is not None]
            self._queue += [tasks[i] for i in sorted(run.rng.permutation(len(tasks))[: max(size // 2, 1)])]
        self._queue = self._queue[-2 * size :]  # the queue only grows if a batch has a single prompt
        if len(self._queue) >= size:
            due, self._queue = self._queue[:size], self._queue[size:]
            run.further_step(self._judged(due, run) + self._corrected(due, run))
            run.count("tasks_trained", size)

    def state_dict(self) -> list[tuple[int, str, str | None]]:
        return [(task.prompt_id, task.request, task.label) for task in self._queue]

    def load_state_dict(self, state: Sequence[tuple[int, str, str | None]]) -> None:
        self._queue = [Task(*saved) for saved in state]

    def _judgement(self, group: Group, run: Run) -> Task | None:
        """Build a task that judges one or two of the group's final answers. Return None if none is marked."""
        answers = [(answer, row.correct) for row in group.rollouts if (answer := _final_answer(row, run))]
        right = [answer for answer, correct in answers if correct]
        wrong = [answer for answer, correct in answers if correct is False and answer not in right]
        if right and wrong and run.rng.random() >= self.pointwise_share:
            good, bad = _any_of(right, run), _any_of(wrong, run)
            first, second, label = _any_of([(good, bad, "a"), (bad, good, "b")], run)
            return self._task(group, self.pairwise_template, label, run, first=first, second=second)
        sides = [(side, label) for side, label in ((right, "yes"), (wrong, "no")) if side]
        if not sides:
            return None
        side, label = _any_of(sides, run)
        return self._task(group, self.pointwise_template, label, run, response=_any_of(side, run))

    def _correction(self, group: Group, shows_reasoning: bool, run: Run) -> Task | None:
        """Build a task that corrects one of the group's wrong rollouts. Return None if there are none."""
        failures = [row for row in group.rollouts if row.correct is False]
        if not failures:
            return None
        row = _any_of(failures, run)
        shown = None if shows_reasoning else _final_answer(row, run)
        response = shown or prompts.transcript(run, group, row)
        return self._task(group, self.reflection_template, None, run, response=response)

    def _task(self, group: Group, template: str, label: str | None, run: Run, **shown: str) -> Task | None:
        request = prompts.fill(run, template, question=prompts.question_of(group.prompt), **shown)
        if len(run.tokenize(prompts.with_question(group.prompt, request))) > self.max_prompt_tokens:
            run.log("tasks_too_long", 1, total=True)
            return None
        return Task(group.prompt_id, request, label)

    def _judged(self, due: Sequence[Task], run: Run) -> list[Group]:
        """Sample and score a group for each judging task, without the system message, which asks for an answer."""
        tasks = [(run.group(task.prompt_id), task.request, task.label) for task in due if task.label is not None]
        asked = [Request(prompts.with_question(group.prompt[-1:], request)) for group, request, _ in tasks]
        size = run.args.num_generations
        rows = iter(run.generate([request for request in asked for _ in range(size)]))
        return [group.sibling([_scored(next(rows), label, run) for _ in range(size)]) for group, _, label in tasks]

    def _corrected(self, due: Sequence[Task], run: Run) -> list[Group]:
        """Sample and score a group for each correction task. In a run with episodes, these are episodes too."""
        tasks = [(run.group(task.prompt_id), task.request) for task in due if task.label is None]
        asked = [prompts.with_question(group.prompt, request) for group, request in tasks]
        groups = run.sample([group for group, _ in tasks], run.args.num_generations, asked)
        for group in groups:
            for correct in group.verdicts:
                run.log("correction_accuracy", correct)
        return groups


def _any_of(choices: Sequence[T], run: Run) -> T:
    return choices[int(run.rng.integers(len(choices)))]


def _final_answer(row: Rollout, run: Run) -> str | None:
    """Return the marked answer, or None if the rollout was truncated and its mark may be only a guess."""
    return marked_answer(prompts.last_turn(run, row)) if row.finished else None


def _scored(row: Rollout, label: str, run: Run) -> Rollout:
    """Score a judgement: 1 if its marked answer equals the label, and otherwise 0."""
    if row.rewards:  # the request was skipped
        return row
    is_right = exact_answer([(_final_answer(row, run) or "").casefold()], [label]) == [1.0]
    run.log("judgement_accuracy", is_right)
    reward = float(is_right)
    return row.replace(rewards={run.name: reward}, reward=reward, correct=is_right, meta={"true judgement": label})
