"""VCRL: train on groups of high reward variance, and refill from a bank of prompts that lately had it."""

from collections import Counter
from collections.abc import Sequence
from statistics import pvariance
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from trl_ext import Group, Needs, Plugin, Run

_SMALLEST_SAFE_BATCH = 16


def variance_score(verdicts: Sequence[bool]) -> float:
    """Return k(G − k) / (⌊G/2⌋ · ⌈G/2⌉): the variance of correctness, as a fraction of its maximum."""
    size, correct = len(verdicts), sum(verdicts)
    return correct * (size - correct) / max(size**2 // 4, 1)


def graded_score(rewards: Sequence[float], low: float, high: float) -> float:
    """Return σ² / σ²_max for rewards from `low` to `high`. With only those two values, it equals `variance_score`."""
    size = len(rewards)
    if size < 2:
        return 0.0
    return min(pvariance(rewards) * size**2 / (high - low) ** 2 / (size**2 // 4), 1.0)


class Vcrl(Plugin):
    """Replaces low-variance groups with prompts from a bank of recent high-variance ones."""

    paper = "VCRL, arXiv 2509.19803"
    sourcing = "second-hand: the abstract, summaries and reviews; not a verified reproduction"
    departures = (
        "The bank's order, update rule and size are unverified or our own. If the bank runs short, the batch is "
        "smaller.",
        "A replacement group below the threshold is dropped, and does not count in the loss's denominator.",
        "If the bank runs short, all-wrong groups are dropped only if no later plugin adds a correct rollout to them.",
    )

    threshold: float = Field(0.8, gt=0, le=1)
    """κ: the minimum normalised variance that a group needs to be trained on."""
    early_threshold: float = Field(0.3, ge=0, le=1)
    """κ during the first `early_steps`."""
    early_steps: int = Field(20, ge=0)
    momentum: float = Field(0.9, ge=0, le=1)
    """α in P ← αP + (1 − α) · wait, which lifts the priority of prompts as they wait."""
    max_replays: int = Field(2, ge=0)
    """How often one prompt may be taken from the bank in a run."""
    bank_size: int = Field(10_000, ge=1)
    """Past this many prompts, those of lowest priority leave the bank."""
    reward_range: tuple[float, float] | None = None
    """For graded rewards: the lowest and highest total. The totals' variance is then used; lower both thresholds."""

    _bank: dict[int, tuple[float, int]] = PrivateAttr()
    """For each prompt in the bank, its priority P and the batches that it has waited."""
    _replays: Counter[int] = PrivateAttr()

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            raise ValueError("reward_range must be [lowest, highest]")
        return self

    def setup(self, run: Run) -> Needs:
        if run.batch_prompts < _SMALLEST_SAFE_BATCH:
            run.warn(
                f"in a batch of {run.batch_prompts} prompts often no group reaches the threshold, and that step has "
                "no rollout to train on. Raise generation_batch_size, or lower `threshold`."
            )
        if self.early_threshold != self.threshold:
            run.warn_if_shorter(self.early_steps + 1, "steps", "`threshold` never takes over. Lower early_steps.")
        self.load_state_dict({"bank": {}, "replays": {}})
        run.explain_idle("every group reached the threshold")
        return Needs(
            verdicts=self.reward_range is None,
            graded_form="reward_range: [lowest, highest]",
            indexed_data=True,
            traits=("drops flat groups",),
            before=("edit_groups",),
            cost="a new group for each one dropped, while the bank has prompts",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        kept, dropped = [], []
        for group in groups:
            if group.drawn and not self._qualifies(group, run):
                dropped.append(group)
            else:
                kept.append(group)
        replayed = self._take_from_bank(len(dropped), run)
        refills = [group for group in run.draw(replayed) if self._qualifies(group, run)]

        # A later plugin may inject a solution into an all-wrong group, so keep such groups where the batch has room.
        failed = [group for group in dropped if group.verdicts and not any(group.verdicts)]
        spared = failed[: len(dropped) - len(refills)]
        for group in spared:
            run.drop_unless_rescued(group)
        run.count("groups_dropped", len(dropped) - len(spared) + len(replayed) - len(refills))
        run.count("prompts_replayed", len(replayed))
        return kept + refills + spared

    def end_step(self, drawn: list[Group], run: Run) -> None:
        for prompt_id, (priority, wait) in self._bank.items():
            waited = wait + 1
            self._bank[prompt_id] = (self.momentum * priority + (1 - self.momentum) * waited, waited)
        for group in drawn:
            if self._qualifies(group, run) and self._replays[group.prompt_id] < self.max_replays:
                self._bank[group.prompt_id] = self._score(group), 0
        for prompt_id in self._prompts_by_priority()[self.bank_size :]:
            del self._bank[prompt_id]
        run.log("bank_size", len(self._bank))

    def state_dict(self) -> dict[str, Any]:
        return {"bank": self._bank, "replays": dict(self._replays)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bank, self._replays = state["bank"], Counter(state["replays"])

    def _score(self, group: Group) -> float:
        if self.reward_range is None:
            return variance_score(group.verdicts)
        return graded_score(group.total_rewards, *self.reward_range)

    def _qualifies(self, group: Group, run: Run) -> bool:
        """Return whether the group's score p reaches κ."""
        threshold = self.early_threshold if run.step < self.early_steps else self.threshold
        return self._score(group) >= threshold

    def _take_from_bank(self, count: int, run: Run) -> list[int]:
        """Remove and return up to `count` prompts of the highest priority that are not already in the batch."""
        present = {group.prompt_id for group in run.drawn}
        taken = [prompt_id for prompt_id in self._prompts_by_priority() if prompt_id not in present][:count]
        for prompt_id in taken:
            del self._bank[prompt_id]
        self._replays.update(taken)
        return taken

    def _prompts_by_priority(self) -> list[int]:
        """Return the bank's prompts, highest priority first."""
        return sorted(self._bank, key=lambda prompt_id: -self._bank[prompt_id][0])
