"""ThinkTuning: a teacher's reflection is appended to some rollouts, and trained on as the policy's own text."""

import math
from typing import Annotated

import torch
from pydantic import Field

from trl_ext import Group, Needs, Plugin, Rollout, Run, Surrogate, Tokens, UsageError, prompts
from trl_ext.critics import AnyCritic, Attempt
from trl_ext_judges.judging import check_judge, tagged

_LARGEST_ADVANTAGE = 4.0
"""A_max in the paper. A_min is its negative."""
_UNLIKELY = 0.01
"""A token that is less likely than this, and has a negative advantage, keeps the clipped surrogate."""
_REQUEST = (
    "Question:\n{question}\n\nA student's response:\n{response}\n\n"
    "Read the response as if you had written it yourself, and reply in three parts. Inside <verdict></verdict>, write "
    "correct or incorrect. Inside <reason></reason>, say briefly why. Inside <reflection></reflection>, go on in the "
    "first person: doubt a step, check it or try another way, and end with the final answer in the response's form."
)


def read_guidance(reply: str, _: Attempt) -> tuple[str, str]:
    """Parse the teacher's reason and reflection. The verdict must be present, but is not used."""
    if tagged(reply, "verdict").strip(" *.").casefold() not in ("correct", "incorrect"):
        raise ValueError("its verdict is neither correct nor incorrect")
    return tagged(reply, "reason"), tagged(reply, "reflection")


class ThinkTuning(Plugin):
    """Early in a run, appends a frozen teacher's reflection to some rollouts, and trains on the whole text."""

    paper = "ThinkTuning, arXiv 2508.07616"
    sourcing = "authors' code"
    departures = (
        "c depends on the advantage, as in the formula. The authors' code swaps its bounds, so its c is always −0.001.",
        "The request is our own wording, without examples.",
        "The teacher's text may take a rollout beyond max_completion_length, where the authors truncate it.",
        "The schedule counts optimiser steps, and there is no dual clip.",
    )

    teacher: AnyCritic = Field("initial", validate_default=True)
    """The model that writes the reflections, without seeing the answer. The default is the initial policy."""
    share: float = Field(0.1, gt=0, le=1)
    """f₀: the initial fraction of each group's finished rollouts to guide. At least one is always guided."""
    final_share: float = Field(0.01, ge=0, le=1)
    """f_min: the value that the fraction decays to, linearly."""
    decay_steps: int = Field(16, ge=1)
    """The number of optimiser steps that the decay takes."""
    stop_share: float = Field(0.06, ge=0)
    """Guidance ends when the fraction has fallen to this value."""
    shaping: float = Field(0.001, ge=0, lt=_UNLIKELY)
    """c₁ = −c₂: the value of c at an advantage of 4."""
    finished_only: bool = True
    """Whether to guide only rollouts that were not truncated."""
    separator: str = "\n\n"
    """The text inserted before the teacher's reason, and before its reflection."""
    template: Annotated[str, prompts.fields("response", optional=("question",))] = _REQUEST
    """The request to the teacher, with {question} and {response}."""

    def setup(self, run: Run) -> Needs:
        if self.share <= self.stop_share:
            raise UsageError("guidance would end before it began. Raise `share` above stop_share.")
        if self.final_share > self.share:
            raise UsageError("the guided fraction can only decay. Lower final_share to `share` at most.")
        if self.final_share <= self.stop_share:
            guided = math.ceil(self.decay_steps * (self.share - self.stop_share) / (self.share - self.final_share))
            run.warn_if_shorter(guided + 1, "steps", "Guidance never ends. Lower decay_steps.")
        check_judge(self.teacher, run)
        run.explain_idle("no rollout ended within max_completion_length, or the teacher always failed")
        return Needs(
            traits=(
                "acts on first attempts",
                "retries or replaces rows",
                "gives rows their own loss",
                "reads one turn",
            ),
            cost="a teacher's reflection on some rollouts, while guidance lasts",
            token_scope="row",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        share = self.share - (self.share - self.final_share) * min(run.step / self.decay_steps, 1)
        if share <= self.stop_share:
            return groups
        chosen = [(i, row) for i, group in enumerate(groups) for row in self._choose(group, share, run)]
        attempts = [Attempt(groups[i], row, reveal=False, request=self.template) for i, row in chosen]
        for (i, row), guidance in zip(chosen, self.teacher.rulings(attempts, read_guidance, run), strict=True):
            if guidance is None:
                continue
            guided = self._extended(groups[i], row, guidance, run)
            run.count("rows_guided", guided.finished)
            if guided.finished:
                groups[i] = groups[i].replacing([row], [guided])
        return groups

    def objective(self, tokens: Tokens, run: Run) -> Surrogate:
        """Return −A · p / (sg(p) + c), as a surrogate whose ratio is 1 and whose advantage is A · p / (p + c)."""
        logps, advantages = tokens.logps, tokens.advantages
        p = logps.detach().exp()
        denominator = p + self.shaping * (advantages / _LARGEST_ADVANTAGE).clamp(-1, 1)
        weights = torch.where((denominator > 0) & (denominator <= 1), p / denominator, 1.0)
        is_clipped = (advantages < 0) & (p < _UNLIKELY)
        log_ratio = logps - torch.where(is_clipped, tokens.old_logps, logps.detach())
        low, high = run.epsilons
        return Surrogate(log_ratio, torch.where(is_clipped, advantages, advantages * weights), 1 - low, 1 + high)

    def _choose(self, group: Group, share: float, run: Run) -> list[Rollout]:
        """Choose the rollouts to guide at random, whether they are correct or not."""
        eligible = [row for row in group.fresh if row.finished or (any(row.mask) and not self.finished_only)]
        count = max(math.floor(share * len(eligible) + 1e-9), 1)
        return [eligible[i] for i in run.rng.permutation(len(eligible))[:count]]

    def _extended(self, group: Group, row: Rollout, guidance: tuple[str, str], run: Run) -> Rollout:
        """Replace the rollout's EOS token with the teacher's text. The result is unscored, so the core scores it."""
        own = row.completion_ids[:-1] if row.finished else row.completion_ids
        text = "".join(self.separator + part for part in guidance)
        extended = run.rollout_from_text(group.prompt, text, prefix=own)
        return extended.replace(objective=run.name, meta={**row.meta, "reflection": text.strip()})
