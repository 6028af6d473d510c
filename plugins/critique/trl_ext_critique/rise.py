"""RISE: the policy learns to grade its own fresh solutions, in the update that teaches it to solve."""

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


def label(solution: Rollout, run: Run) -> float:
    """Return the true rating of a solution."""
    if solution.correct:
        return RIGHT
    return WRONG if marked_answer(prompts.last_turn(run, solution)) else UNMARKED


def rating_reward(text: str, expected: float) -> float:
    """Return a verification's reward: 1 for the true rating, −0.5 for another, and −1 if it marks none."""
    rating = marked_answer(text)
    if not rating:
        return UNMARKED
    try:
        value = float(rating.replace("−", "-"))
    except ValueError:
        return WRONG
    return RIGHT if value == expected else WRONG


class Rise(Plugin):
    """Adds groups in which the policy rates one of its own solutions, and is paid for the true rating."""

    paper = "RISE, arXiv 2505.13445"
    sourcing = "authors' code"
    departures = (
        "Each verification prompt is a GRPO group. The authors use PPO with a value model.",
        "The request is our own wording, and one that is too long is skipped, not cut. Solutions keep your rewards.",
    )

    share: float = Field(0.125, gt=0)
    """M / B: the number of solutions to verify, per prompt in the batch. At least one is verified."""
    min_characters: int = Field(0, ge=0)
    """A verification with fewer characters than this earns −1. The authors' optional limit is 800."""
    max_prompt_tokens: int = Field(8192, ge=1)
    """A request to verify is skipped if it has more tokens than this."""
    template: Annotated[str, prompts.fields("response", optional=("question",))] = _REQUEST
    """The request to verify, with {question} and {response}."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no solution could be scored, or none fitted in max_prompt_tokens")
        due = self._count_to_verify(run.batch_prompts)
        share = due / run.batch_prompts
        if share > 1.5 * self.share:
            run.warn(
                f"it verifies at least one solution, so with {run.batch_prompts} prompts per batch its `share` is "
                f"{share:.1%} instead of {self.share:.1%}. Raise generation_batch_size, or accept the extra cost."
            )
        return Needs(verdicts=True, total_reward=True, cost=f"a group of verifications for {share:.1%} of the prompts")

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        tasks = []
        for group, solution in self._pick_solutions(groups, run):
            response = prompts.transcript(run, group, solution)
            text = prompts.fill(run, self.template, question=prompts.question_of(group.prompt), response=response)
            prompt = prompts.with_question(group.prompt[-1:], text)  # without the task's system message
            if len(run.tokenize(prompt)) <= self.max_prompt_tokens:
                tasks.append((group, label(solution, run), prompt))

        size = run.args.num_generations
        verifications = iter(run.generate([Request(prompt) for _, _, prompt in tasks for _ in range(size)]))
        run.count("groups_added", len(tasks))
        added = []
        for group, true_rating, _ in tasks:
            added.append(
                group.sibling([self._score_verification(next(verifications), true_rating, run) for _ in range(size)])
            )
        return groups + added

    def _pick_solutions(self, groups: list[Group], run: Run) -> list[tuple[Group, Rollout]]:
        """Pick random solutions to verify, taking one from every prompt before a second from any."""
        drawn = [group for group in groups if group.drawn]
        shuffled = [[group.drawn[i] for i in run.rng.permutation(len(group.drawn))] for group in drawn]
        picked = []
        for turn in zip_longest(*shuffled):
            for group, solution in zip(drawn, turn, strict=True):
                if solution is not None and solution.correct is not None:
                    picked.append((group, solution))
        return picked[: self._count_to_verify(len(drawn))]

    def _count_to_verify(self, prompts: int) -> int:
        """Return M, the number of solutions to verify in a batch of this many prompts."""
        return max(round(self.share * prompts), 1)

    def _score_verification(self, row: Rollout, expected: float, run: Run) -> Rollout:
        """Score a verification's rating. A truncated one counts as unmarked, since its rating may be a guess."""
        if row.rewards:  # the request was skipped
            return row
        is_complete = row.finished and len(row.text) >= self.min_characters
        reward = rating_reward(row.text, expected) if is_complete else UNMARKED
        run.log("rating_accuracy", reward == RIGHT)
        notes = {"true rating": f"{expected:g}"}
        return row.replace(rewards={run.name: reward}, reward=reward, correct=reward == RIGHT, meta=notes)
