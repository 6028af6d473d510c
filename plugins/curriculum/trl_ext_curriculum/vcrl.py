"""VCRL: train on groups of high reward variance, and refill from a bank of prompts that lately had it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Run


def variance_score(verdicts: Sequence[bool]) -> float:
    """k(G − k) / (⌊G/2⌋ · ⌈G/2⌉): the variance of correctness, as a share of the most that it can be."""
    size, correct = len(verdicts), sum(verdicts)
    return correct * (size - correct) / max(size**2 // 4, 1)


class Vcrl(Plugin):
    """Replaces groups of low variance with prompts from a bank of those that recently had a high one."""

    paper = "VCRL, arXiv 2509.19803"
    sourcing = "second-hand: the abstract, summaries and reviews; not a verified reproduction"
    departures = (
        "The bank's order, its update and its size are unverified or our own. If it runs short, so does the batch.",
        "A refill that falls short of the threshold is dropped, and so leaves the normaliser too.",
    )

    threshold: float = Field(0.8, gt=0, le=1)
    """κ: the least score that a group needs."""
    early_threshold: float = Field(0.3, ge=0, le=1)
    """κ during the first `early_steps`."""
    early_steps: int = Field(20, ge=0)
    momentum: float = Field(0.9, ge=0, le=1)
    """α in P ← αP + (1 − α) · wait, which lifts the priority of prompts as they wait."""
    max_replays: int = Field(2, ge=0)
    """How often one prompt may be taken from the bank in a run."""
    bank_size: int = Field(10_000, ge=1)
    """Past this many prompts, those of lowest priority leave the bank."""

    _bank: dict[int, tuple[float, int]] = PrivateAttr()
    _replays: Counter[int] = PrivateAttr()

    def setup(self, run: Run) -> Needs:
        self.load_state_dict({"bank": {}, "replays": {}})
        run.explain_idle("every group reached the threshold")
        return Needs(
            indexed_data=True,
            before=("edit_groups",),
            cost="a new group for each one dropped, while the bank has prompts",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        kept = [group for group in groups if not group.drawn or self._qualifies(group, run)]
        present = {group.prompt_id for group in run.drawn}
        ids = [prompt_id for prompt_id in self._ranked() if prompt_id not in present][: len(groups) - len(kept)]
        for prompt_id in ids:
            del self._bank[prompt_id]
        self._replays.update(ids)
        refills = [group for group in run.draw(ids) if self._qualifies(group, run)]
        run.count("groups_dropped", len(groups) - len(kept) + len(ids) - len(refills))
        run.count("prompts_replayed", len(ids))
        return kept + refills

    def end_step(self, drawn: list[Group], run: Run) -> None:
        for prompt_id, (priority, wait) in self._bank.items():
            self._bank[prompt_id] = self.momentum * priority + (1 - self.momentum) * (wait + 1), wait + 1
        for group in drawn:
            if self._qualifies(group, run) and self._replays[group.prompt_id] < self.max_replays:
                self._bank[group.prompt_id] = variance_score(group.verdicts), 0
        for prompt_id in self._ranked()[self.bank_size :]:
            del self._bank[prompt_id]
        run.log("bank_size", len(self._bank))

    def state_dict(self) -> dict[str, Any]:
        return {"bank": self._bank, "replays": dict(self._replays)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bank, self._replays = state["bank"], Counter(state["replays"])

    def _qualifies(self, group: Group, run: Run) -> bool:
        return variance_score(group.verdicts) >= (
            self.early_threshold if run.step < self.early_steps else self.threshold
        )

    def _ranked(self) -> list[int]:
        return sorted(self._bank, key=lambda prompt_id: -self._bank[prompt_id][0])
