"""VADE: choose prompts by Thompson sampling on their success rates."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr, model_validator

from trl_ext import Group, Needs, Plugin, Remedy, Run

Counts = NDArray[np.float64]
"""Shape `(prompts, 2)`: decayed counts of successes and failures."""
_BATCHES_IN_A_POOL = 32
"""On a dataset of more batches than this, prompts without a history crowd out those that are known to be useful."""


def most_informative(rates: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` highest p(1 − p)², best first. The score peaks at a success rate of 1/3."""
    gain = rates * (1 - rates) ** 2
    best = np.argpartition(-gain, count - 1)[:count]
    return best[np.lexsort((best, -gain[best]))]


def decayed(counts: Counts, seen: dict[int, tuple[int, int]], decay_selected: float, decay_idle: float) -> Counts:
    """Return the counts after a step. `seen` holds the successes and failures of each prompt that was sampled."""
    result = counts * decay_idle
    for prompt_id, outcome in seen.items():
        result[prompt_id] = decay_selected * counts[prompt_id] + outcome
    return result


class Vade(Plugin):
    """Tracks each prompt's success rate, and picks informative prompts before generating."""

    paper = "VADE, arXiv 2511.18902"
    sourcing = "second-hand: the abstract and a third party's notes; not a verified reproduction"
    departures = ("Both decay rates are unverified, and the counts start at zero; the authors' values are unknown.",)
    remedies = (Remedy("all-right"),)

    decay_selected: float = Field(0.2, ge=0, le=1)
    """λ1: the share of its history that a prompt keeps when it is sampled."""
    decay_idle: float = Field(0.999, ge=0, le=1)
    """λ2: the share that every other prompt keeps at each step."""
    max_unseen: int | None = Field(None, ge=1)
    """The maximum number of unseen prompts that compete in one selection. By default all; set it on large datasets."""

    _counts: Counts = PrivateAttr()

    @model_validator(mode="after")
    def _selected_prompts_forget_faster(self) -> Self:
        if self.decay_selected > self.decay_idle:
            raise ValueError(f"decay_selected ({self.decay_selected}) must not exceed decay_idle ({self.decay_idle})")
        return self

    def setup(self, run: Run) -> Needs:
        self._counts = np.zeros((run.dataset_size, 2))
        if run.dataset_size == run.batch_prompts:
            run.warn(
                "one batch takes every prompt, so there is nothing to choose. Add prompts, or lower the batch size."
            )
        is_large = run.dataset_size > _BATCHES_IN_A_POOL * run.batch_prompts
        if self.max_unseen is None and is_large and (run.epochs or 0) < 3:
            run.warn(
                f"with {run.dataset_size:,} prompts and so short a run, it will almost always choose prompts that it "
                f"has never seen, which is close to uniform sampling. Set `max_unseen: {run.batch_prompts * 2}`."
            )
        return Needs(verdicts=True, indexed_data=True)

    def select_prompts(self, count: int, candidates: NDArray[np.int64], run: Run) -> list[int]:
        candidates = self._contenders(count, candidates, run)
        successes, failures = self._counts[candidates].T
        sampled_rates = run.rng.beta(successes + 1, failures + 1)
        chosen = most_informative(sampled_rates, count)
        expected_rates = (successes + 1) / (successes + failures + 2)
        run.count("prompts_chosen", count)
        run.log("revisited_share", float(np.mean(successes[chosen] + failures[chosen] > 0)))
        run.log("expected_success", float(np.mean(expected_rates[chosen])))
        return [int(prompt_id) for prompt_id in candidates[chosen]]

    def end_step(self, drawn: list[Group]) -> None:
        seen: dict[int, tuple[int, int]] = {}
        for group in drawn:
            successes, failures = seen.get(group.prompt_id, (0, 0))
            seen[group.prompt_id] = successes + group.verdicts.count(True), failures + group.verdicts.count(False)
        self._counts = decayed(self._counts, seen, self.decay_selected, self.decay_idle)

    def state_dict(self) -> Counts:
        return self._counts

    def load_state_dict(self, state: Counts) -> None:
        self._counts = state

    def _contenders(self, count: int, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        """Return all seen candidates, plus `max_unseen` random unseen ones, or more if needed to reach `count`."""
        if self.max_unseen is None:
            return candidates
        is_seen = self._counts[candidates].any(axis=1)
        seen, unseen = candidates[is_seen], candidates[~is_seen]
        wanted = min(max(self.max_unseen, count - len(seen)), len(unseen))
        return np.concatenate([seen, run.rng.choice(unseen, wanted, replace=False)])
