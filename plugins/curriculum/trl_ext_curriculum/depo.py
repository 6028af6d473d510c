"""DEPO's online filter: in each batch of candidate prompts, generate only for the most explorable ones."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Rollout, Run, UsageError


def explorability(rows: Sequence[Rollout], entropies: Sequence[float], entropy_limit: float | None) -> float:
    """Return the mean of |A_i| · e_i · I_i over a group's scored rollouts.

    e_i is rollout i's mean entropy, from `entropies`. I_i is 0 for a wrong rollout whose entropy is above the limit,
    and otherwise 1.
    """
    rewards = [row.reward or 0.0 for row in rows]
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4
    of_correct = [entropy for row, entropy in zip(rows, entropies, strict=True) if row.correct]
    limit = math.inf if entropy_limit is None else entropy_limit * fmean(of_correct or [0.0])
    return fmean(
        abs(reward - mean) / spread * entropy if row.correct or entropy <= limit else 0.0
        for row, reward, entropy in zip(rows, rewards, entropies, strict=True)
    )


class Depo(Plugin):
    """Shrinks the batch from epoch to epoch, to the prompts whose rollouts have been varied and uncertain."""

    paper = "DEPO, arXiv 2509.01321"
    sourcing = "second-hand: a third party's notes; not a verified reproduction"
    departures = (
        "Only the online filter is built. The offline selection of a subset of the data is not.",
        "All defaults are unverified, as are the mean token entropy and the form of the limit on wrong rollouts.",
        "The window holds a prompt's last visits, not epochs, and replayed prompts come on top of the best ones.",
        "Nothing is skipped in the first epoch, prompts without a history rank first, and the share has a floor. "
        "These choices are our own.",
    )

    window: int = Field(5, ge=1, le=100)
    """s: the visits over which a prompt's explorability is averaged."""
    initial_share: float = Field(1.0, gt=0, le=1)
    """α₀ in α = α₀ − d · epoch, the share of the candidates that is kept for its explorability."""
    decay: float = Field(0.05, ge=0, le=1)
    """d: how much the share α falls in each epoch."""
    min_share: float = Field(0.1, gt=0, le=1)
    """The lower bound on α."""
    replay_share: float = Field(0.05, ge=0, lt=1)
    """ρ: an extra share of the candidates that is kept because those prompts have been sampled least."""
    entropy_limit: float | None = Field(1.5, gt=0)
    """λ: a wrong rollout counts if its entropy is at most λ times the correct ones' mean. With None, all count."""

    _scores: NDArray[np.float32] = PrivateAttr()
    """Shape `(prompts, window)`: a ring buffer of each prompt's explorability at its last visits."""
    _visits: NDArray[np.int32] = PrivateAttr()
    _waiting: NDArray[np.bool_] = PrivateAttr()
    """For each prompt, whether it has yet to be a candidate in this pass over the data."""
    _offered: int = PrivateAttr()
    """The number of candidates before this batch, which determines the epoch."""
    _offered_now: int = PrivateAttr()

    def setup(self, run: Run) -> Needs:
        self._scores = np.zeros((run.dataset_size, self.window), np.float32)
        self._visits, self._waiting = np.zeros(run.dataset_size, np.int32), np.ones(run.dataset_size, np.bool_)
        self._offered = self._offered_now = 0
        run.explain_idle("the run ended before the epoch in which the batch first shrinks")
        if self._count_kept(run.batch_prompts, epoch=2**31) == run.batch_prompts:
            raise UsageError(
                f"it would always keep all {run.batch_prompts} prompts of a batch. Raise decay or "
                "generation_batch_size, or lower min_share or replay_share."
            )
        if (
            run.epochs is not None
            and self._count_kept(run.batch_prompts, math.ceil(run.epochs) - 1) == run.batch_prompts
        ):
            run.warn(
                f"this run lasts {run.epochs:.3g} epochs, and ends before the first prompt is skipped. That is in the "
                "second epoch at the earliest. Raise max_steps, num_train_epochs or decay, or use fewer prompts."
            )
        return Needs(
            verdicts=self.entropy_limit is not None,
            graded_form="entropy_limit: null",
            indexed_data=True,
            traits=("compares rows",),
            cost="the entropy of groups whose rewards differ, which may take a forward pass",
        )

    def count_prompts(self, count: int, run: Run) -> int:
        return self._count_kept(count, self._epoch(run))

    def select_prompts(self, count: int, candidates: NDArray[np.int64], run: Run) -> list[int]:
        epoch, whole = self._epoch(run), run.batch_prompts
        offered = self._offer(
            min(round(count * whole / self._count_kept(whole, epoch)), len(candidates)), candidates, run
        )
        visits = self._visits[offered]
        means = self._scores[offered].sum(axis=1) / visits.clip(1, self.window)
        ranked = np.argsort(-np.where(visits > 0, means, np.inf), kind="stable")
        replays = self._replays(count, epoch, run)
        best, rest = ranked[: count - replays], ranked[count - replays :]
        neglected = rest[np.argsort(visits[rest], kind="stable")[:replays]]
        run.count("prompts_skipped", len(offered) - count)
        return [int(prompt_id) for prompt_id in offered[np.sort(np.concatenate([best, neglected]))]]

    def end_step(self, drawn: list[Group], run: Run) -> None:
        scored = [[] if group.flat else [row for row in group.rollouts if row.reward is not None] for group in drawn]
        logprobs = iter(run.logprobs([row for rows in scored for row in rows]))
        for group, rows in zip(drawn, scored, strict=True):
            entropies = [fmean(row.own(next(logprobs).entropy) or [0.0]) for row in rows]
            score = explorability(rows, entropies, self.entropy_limit) if rows else 0.0
            self._scores[group.prompt_id, self._visits[group.prompt_id] % self.window] = score
            self._visits[group.prompt_id] += 1
            run.log("explorability", score)
        self._offered, self._offered_now = self._offered + self._offered_now, 0

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self._scores, "visits": self._visits, "waiting": self._waiting, "offered": self._offered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["scores"].shape[1] != self.window:
            raise UsageError(f"the checkpoint was saved with `window: {state['scores'].shape[1]}`. Resume with that.")
        self._scores, self._visits = state["scores"], state["visits"]
        self._waiting, self._offered = state["waiting"], state["offered"]

    def _epoch(self, run: Run) -> int:
        """Return the epoch, counted from 0. As in TRL, an epoch consists only of full batches."""
        return self._offered // (run.dataset_size - run.dataset_size % run.batch_prompts)

    def _share(self, epoch: int) -> float:
        """Return α + ρ, the share of the candidates that is kept in this epoch."""
        alpha = max(self.initial_share - self.decay * epoch, self.min_share)
        return min(alpha + self.replay_share, 1.0) if epoch else 1.0

    def _count_kept(self, candidates: int, epoch: int) -> int:
        return max(round(self._share(epoch) * candidates), 1)

    def _replays(self, count: int, epoch: int, run: Run) -> int:
        """Return how many of `count` prompts are replays. Rounding is random, or a small batch would never replay."""
        return math.floor(count * self.replay_share / self._share(epoch) + run.rng.random())

    def _offer(self, count: int, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        """Take the next `count` candidates of this pass over the data, or start a new pass if too few are left."""
        waiting = candidates[self._waiting[candidates]]
        if len(waiting) < count:
            self._waiting[:], waiting = True, candidates
        offered = run.rng.choice(waiting, count, replace=False) if run.args.shuffle_dataset else waiting[:count]
        self._waiting[offered] = False
        self._offered_now += count
        return offered
