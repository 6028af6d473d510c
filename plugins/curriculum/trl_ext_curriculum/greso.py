"""GRESO: before generating, skip the prompts whose groups have lately been all right or all wrong."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Remedy, Run

EASY, MIXED, HARD = 1, 0, -1
_LOWEST_P, _HIGHEST_P = 0.05, 0.95
_REFILL_MARGIN = 1.25


def kind_of(group: Group) -> int:
    """Return EASY for an all-right group, HARD for an all-wrong one, and MIXED for any other or an unscored one."""
    verdicts = set(group.verdicts)
    if len(verdicts) != 1:
        return MIXED
    return EASY if True in verdicts else HARD


class Greso(Plugin):
    """Skips prompts that keep giving zero-variance groups, before generating, and refills the batch sparingly."""

    paper = "GRESO, arXiv 2506.02177"
    sourcing = "authors' code, read but not run"
    departures = (
        "Easy and hard mean all and none correct. The authors' thresholds fit only their rewards and groups of 8.",
        "Refills go on until the batch is full or `max_rounds` is reached. The authors have no cap, and stop after the "
        "first round that they expect to fill it.",
        "If skipping would leave less than a batch of prompts, those that came closest to being kept are used too.",
    )
    remedies = (Remedy("all-right"),)

    p_easy: float = Field(0.5, ge=_LOWEST_P, le=_HIGHEST_P)
    """The initial probability of keeping a prompt after one all-right visit. After z in a row it is p^z."""
    p_hard: float = Field(0.5, ge=_LOWEST_P, le=_HIGHEST_P)
    """The initial probability of keeping a prompt after one all-wrong visit. After z in a row it is p^z."""
    flat_share: float = Field(0.25, gt=0, lt=1)
    """ρ: the target share of zero-variance groups. A third of it is for easy groups, and the rest for hard ones."""
    p_step: float = Field(0.01, ge=0, le=1)
    """How far each p moves after a batch."""
    keep_floor: float = Field(0.01, gt=0, le=1)
    """The minimum probability of keeping a prompt."""
    first_round: float = Field(1.5, ge=1, le=100)
    """B₀ / B: the size of the first generation round, in batches. No later round is larger."""
    smallest_round: float = Field(0.25, gt=0, le=1)
    """The minimum size of a refill round, in batches."""
    max_rounds: int = Field(10, ge=0)
    """The maximum number of generation rounds per batch, including the first. 0 means no limit."""

    _streaks: NDArray[np.int32] = PrivateAttr()
    """Each prompt's streak length z: positive for all-right visits, and negative for all-wrong ones."""
    _visited: NDArray[np.bool_] = PrivateAttr()
    _p: dict[int, float] = PrivateAttr()
    """The current keep probability p for `EASY` and for `HARD`."""

    def setup(self, run: Run) -> Needs:
        self._streaks, self._visited = np.zeros(run.dataset_size, np.int32), np.zeros(run.dataset_size, np.bool_)
        self._p = {EASY: self.p_easy, HARD: self.p_hard}
        run.explain_idle("no group was all right or all wrong")
        if run.epochs is not None and run.epochs * self.first_round <= 1:
            run.warn(
                "it skips a prompt only from its second visit on, but without refills this run samples just "
                f"{run.epochs * self.first_round:.3g} of an epoch. Until then it only drops zero-variance groups. "
                "Raise max_steps or num_train_epochs, or use fewer prompts."
            )
        return Needs(
            verdicts=True,
            indexed_data=True,
            traits=("drops flat groups",),
            cautions={"count_prompts": "{other} may shrink the batch, but first_round counts in whole batches."},
            cost=f"{self.first_round:g} batches of prompts for each batch, and refills if too few groups remain",
            max_rounds=self.max_rounds,
            prompts_per_round=math.ceil(self.first_round * run.batch_prompts),
            refill_margin=_REFILL_MARGIN,
            smallest_refill=math.ceil(self.smallest_round * run.batch_prompts),
        )

    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        """Skip prompts at random. The sampler moves past a skipped prompt, so it comes up again in the next epoch."""
        streaks = self._streaks[candidates]
        if not streaks.any():
            return candidates
        chances = np.maximum(np.where(streaks > 0, self._p[EASY], self._p[HARD]) ** np.abs(streaks), self.keep_floor)
        draws = run.rng.random(len(candidates)) / chances  # below 1 with probability `chances`
        is_kept: NDArray[np.bool_] = draws < 1
        if is_kept.sum() < run.batch_prompts:
            is_kept[np.argsort(draws)[: run.batch_prompts]] = True
        run.log("skipped_share", 1 - float(is_kept.mean()))
        run.count("draws_narrowed", not is_kept.all())
        return candidates[is_kept]

    def keep_group(self, group: Group) -> bool:
        return len(group.rollouts) == 1 or not group.flat

    def end_step(self, drawn: list[Group], run: Run) -> None:
        kinds = [kind_of(group) for group in drawn]
        is_past_first_epoch = any(self._visited[group.prompt_id] for group in drawn)
        if is_past_first_epoch:
            self._steer(EASY, kinds.count(EASY) / len(kinds), target=self.flat_share / 3)
            self._steer(HARD, kinds.count(HARD) / len(kinds), target=2 * self.flat_share / 3)
        for group, kind in zip(drawn, kinds, strict=True):
            streak = self._streaks[group.prompt_id]
            self._streaks[group.prompt_id] = streak + kind if np.sign(streak) == kind else kind
            self._visited[group.prompt_id] = True
        run.log("p_easy", self._p[EASY])
        run.log("p_hard", self._p[HARD])

    def state_dict(self) -> dict[str, Any]:
        return {"streaks": self._streaks, "visited": self._visited, "p": self._p}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streaks, self._visited, self._p = state["streaks"], state["visited"], state["p"]

    def _steer(self, kind: int, share: float, target: float) -> None:
        """Lower this kind's keep probability if it reached its target share of the groups, and otherwise raise it."""
        moved = self._p[kind] - self.p_step if share >= target else self._p[kind] + self.p_step
        self._p[kind] = min(max(moved, _LOWEST_P), _HIGHEST_P)
