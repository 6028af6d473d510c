"""Has the policy try again after a critique."""

from collections.abc import Sequence
from typing import Annotated

from trl_ext import prompts
from trl_ext.api.run import Run
from trl_ext.api.types import Rollout
from trl_ext.critics.base import Attempt, Critic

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
