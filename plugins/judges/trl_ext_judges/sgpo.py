"""SGPO: wrong answers are ranked by how far they got before their first mistake."""

import math
import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from trl_ext import Group, Needs, Plugin, Rollout, Run, prompts
from trl_ext.critics import AnyCritic, Attempt
from trl_ext_judges.judging import check_judge, short_ruling

_REQUEST = (
    "Question:\n{question}\n\nA reference:\n{solution}\n\nA wrong attempt, step by step:\n{response}\n\n"
    "Find the first step that holds a mistake. If you find none, take the last step. Explain in a few lines, and end "
    "with that step's number, from 1 to {steps}, inside <step></step>."
)


def read_progress(reply: str, attempt: Attempt) -> float:
    """Return RTS: the fraction of steps that come before the one that the judge names."""
    steps, named = int(attempt.fields["steps"]), short_ruling(reply, "step").removeprefix("step").strip()
    if not named.isdecimal() or not 1 <= int(named) <= steps:
        raise ValueError(f"it names no step from 1 to {steps}")
    return (int(named) - 1) / steps


class Sgpo(Plugin):
    """Has a judge find each wrong answer's first mistake, and rewards the fraction of steps before it."""

    paper = "SGPO, arXiv 2505.11595"
    sourcing = "second-hand: abstracts, survey notes and a third party's code. No code of the authors was found"
    departures = (
        "The reward rises with the correct prefix, as the paper intends. In the third party's formula it falls.",
        "β, γ and the scope are unverified. Length is counted in steps, and the judge is asked once, without voting.",
        "The request is our own wording, and the default judge is the initial policy.",
    )

    judge: AnyCritic = Field("initial", validate_default=True)
    """The model that gives the number of the first wrong step. It sees the `solution` column, or else `answer`."""
    steepness: float = Field(10.0, gt=0, le=500)
    """β in σ(β · (RTS − γ))."""
    midpoint: float = Field(0.5, ge=0, le=1)
    """γ: the fraction of correct steps that earns half of a correct answer's reward."""
    scope: Literal["all_wrong", "every_group"] = "all_wrong"
    """The groups whose wrong answers are judged."""
    separator: re.Pattern[str] = Field(r"\n", validate_default=True)
    """A regular expression that ends a step. In an episode, each line that the policy wrote is a step."""
    template: Annotated[str, prompts.fields("response", optional=("question", "answer", "solution", "steps"))] = (
        _REQUEST
    )
    """The request to the judge, with the numbered steps as {response}, and their number as {steps}."""

    @field_validator("separator")
    @classmethod
    def _captures_nothing(cls, pattern: re.Pattern[str]) -> re.Pattern[str]:
        if pattern.groups:
            raise ValueError("A capturing group would count as a step. Write the group as (?:...)")
        return pattern

    def setup(self, run: Run) -> Needs:
        check_judge(self.judge, run)
        run.explain_idle("no group was all wrong" if self.scope == "all_wrong" else "no answer was wrong")
        loses_groups = "it learns from all-wrong groups, and {other} drops those before they are judged."
        return Needs(
            verdicts=True,
            total_reward=True,
            traits=("acts on first attempts", "compares rows"),
            cautions={"keep_group": loses_groups, "drops flat groups": loses_groups},
            cost="a judge call for each wrong answer" + " of an all-wrong group" * (self.scope == "all_wrong"),
        )

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        due = {(i, j): self._attempt(g, g.rollouts[j], run) for i, g in enumerate(groups) for j in self._due(g)}
        asked = {place: attempt for place, attempt in due.items() if attempt.response}
        rulings = dict(zip(asked, self.judge.rulings(list(asked.values()), read_progress, run), strict=True))
        for i, group in enumerate(groups):
            progress = {j: rulings.get((i, j), 0.0) for j in self._due(group)}  # an empty answer has no right step
            if any(value is not None for value in progress.values()):
                rows = list(group.rollouts)
                for j, value in progress.items():
                    rows[j] = self._rewarded(rows[j], value, group, run)
                groups[i] = group.with_rollouts(rows)
        return groups

    def _due(self, group: Group) -> list[int]:
        """Return the indices of the rollouts to judge."""
        if not group.drawn or (self.scope == "all_wrong" and any(group.verdicts)):
            return []
        return [j for j, row in enumerate(group.rollouts) if row.correct is False and row.awaits_advantage]

    def _attempt(self, group: Group, row: Rollout, run: Run) -> Attempt:
        """Build the judge's request, with the steps numbered. Tool results are shown, but are not steps."""
        text, is_episode = prompts.transcript(run, group, row), row.episode is not None
        lines, steps = [], 0
        for part in text.splitlines() if is_episode else self.separator.split(text):
            if is_episode and part.startswith("> "):
                lines.append(part)
            elif part.strip():
                steps += 1
                lines.append(f"Step {steps}: {part.strip()}")
        shown = "\n".join(lines) if steps else ""
        return Attempt(group, row, True, self.template, response=shown, extra={"steps": str(steps)})

    def _rewarded(self, row: Rollout, progress: float | None, group: Group, run: Run) -> Rollout:
        """Raise the reward by σ times the gap to a correct answer. If the judge failed, remove the reward."""
        if progress is None:
            return row.replace(reward=None)
        name = run.correctness_reward
        right_scores = [other.rewards.get(name) or 0.0 for other in group.rollouts if other.correct]
        gap = min(right_scores) - (row.rewards.get(name) or 0.0) if right_scores else 1.0
        credit = 1 / (1 + math.exp(-self.steepness * (progress - self.midpoint)))
        run.log("correct_prefix", progress)
        run.count("rows_judged", 1)
        reward = (row.reward or 0.0) + run.reward_weights[name] * gap * credit
        return row.replace(reward=reward, meta={**row.meta, "correct prefix": f"{progress:.0%}"})
