"""Has the policy try again after a critique."""

from collections.abc import Sequence
from typing import Annotated

from trl_ext import prompts
from trl_ext.critics.base import Attempt, Critic
from trl_ext.engine.run import Run
from trl_ext.types import Request, Rollout

RevisionTemplate = Annotated[str, prompts.fields("critique", optional=("question", "response"))]
REVISION = (
    "{question}\n\n"
    "An earlier attempt at this question:\n{response}\n\n"
    "Feedback on that attempt:\n{critique}\n\n"
    "Write a new solution, step by step, that fixes any fault in the attempt. Do not mention the attempt or the "
    "feedback. End with the final answer, in the form that the question asks for."
)


def revisions(attempts: Sequence[Sequence[Attempt]], critic: Critic, template: str, run: Run) -> list[list[Rollout]]:
    """A scored second try at each attempt, in the same nesting, under the prompt that asked for it.

    Each has its critique in `meta`.
    """
    flat = [attempt for part in attempts for attempt in part]
    critiques = critic.critiques(flat, run)
    requests = [
        Request(
            prompts.with_question(attempt.group.prompt, prompts.fill(run, template, **attempt.fields, critique=text))
        )
        for attempt, text in zip(flat, critiques, strict=True)
    ]
    tries = zip(flat, run.generate(requests), critiques, strict=True)
    scored = iter(run.score([a.group.with_rollouts([row.replace(meta={"critique": text})]) for a, row, text in tries]))
    return [[next(scored).rollouts[0] for _ in part] for part in attempts]
