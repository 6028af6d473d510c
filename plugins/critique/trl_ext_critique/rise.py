"""RISE: the policy learns to grade its own fresh solutions, in the update that teaches it to solve."""

from contextlib import suppress
from itertools import zip_longest
from typing import Annotated

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Request, Rollout, Run, prompts
from trl_ext.rewards import marked_answer

RIGHT, WRONG, UNMARKED = 1.0, -0.5, -1.0
_REQUEST = (
    "Question:\n{question}\n\nA solution:\n{response}\n\n"
    "Check this solution briefly. Then rate it: 1 if its final answer is right, -0.5 if that is marked but wrong, and "
    "-1 if it marks no final answer. End with the rating in \\boxed{{}}."
)


def label(solution: Rollout) -> float:
    return RIGHT if solution.correct else WRONG if marked_answer(solution.text) else UNMARKED


def rating_reward(text: str, expected: float) -> float:
    if not (rating := marked_answer(text)):
        return UNMARKED
    with suppress(ValueError):
        return RIGHT if float(rating.replace("−", "-")) == expected else WRONG
    return WRONG


class Rise(Plugin):
    """Adds groups in which the policy rates one of its own solutions, and is paid for the true rating."""

    paper = "RISE, arXiv 2505.13445"
    sourcing = "authors' code"
    departures = (
        "Each verification prompt is a GRPO group. The authors use PPO with a value model.",
        "The request is our own wording, and one that is too long is skipped, not cut. Solutions keep your rewards.",
    )

    share: float = Field(0.125, gt=0)
    """M / B: the solutions to verify for each prompt of the batch. One is verified at least."""
    min_characters: int = Field(0, ge=0)
    """A shorter verification earns −1. The authors' optional limit is 800."""
    max_prompt_tokens: int = Field(8192, ge=1)
    """A longer request is skipped."""
    template: Annotated[str, prompts.fields("response", optional=("question",))] = _REQUEST
    """The request to verify, with {question} and {response}."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no solution could be scored, or none fitted in max_prompt_tokens")
        return Needs(total_reward=True, cost=f"a group of verifications for {self.share:.1%} of the prompts")

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        shuffled = [[(g, g.drawn[i]) for i in run.rng.permutation(len(g.drawn))] for g in groups if g.drawn]
        in_turn = [pair for turn in zip_longest(*shuffled) for pair in turn if pair and pair[1].correct is not None]
        tasks = []
        for group, solution in in_turn[: max(round(self.share * len(shuffled)), 1)]:
            text = prompts.fill(run, self.template, question=prompts.question_of(group.prompt), response=solution.text)
            prompt = prompts.with_question(group.prompt[-1:], text)  # the task's system message asks for an answer
            if len(run.tokenize(prompt)) <= self.max_prompt_tokens:
                tasks.append((group, label(solution), prompt))
        size = run.args.num_generations
        written = iter(run.generate([Request(prompt) for _, _, prompt in tasks for _ in range(size)]))
        run.count("groups_added", len(tasks))
        return groups + [g.sibling([self._scored(next(written), due, run) for _ in range(size)]) for g, due, _ in tasks]

    def _scored(self, row: Rollout, expected: float, run: Run) -> Rollout:
        reward = UNMARKED if len(row.text) < self.min_characters else rating_reward(row.text, expected)
        run.log("rating_accuracy", reward == RIGHT)
        notes = {"true rating": f"{expected:g}"}
        return row.replace(rewards={run.name: reward}, reward=reward, correct=reward == RIGHT, meta=notes)
