"""SPEAR's self-imitation: replay good rollouts of any prompt in bursts, with a weight that fades in."""

import math
from statistics import fmean, median, stdev
from typing import Any

from pydantic import Field, PrivateAttr

from trl_ext import Buffer, BufferSize, Group, Needs, Plugin, Rollout, Run, UsageError


def replay_weight(step: int, warmup: int, final: float) -> float:
    return final * (1 - math.cos(math.pi * min(step / warmup, 1))) / 2 if warmup else final


def draw_size(survivors: int, most: int) -> int:
    """The largest power of two that there are rows for, and `most` at most."""
    return min(most, 1 << (survivors.bit_length() - 1))


class Spear(Plugin):
    """Stores rollouts that beat their group, and imitates those that still beat the recent median."""

    paper = "SPEAR, arXiv 2509.22601"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "Replayed rows join the same optimiser step, and share its normaliser. The authors take separate steps.",
        "It needs no tools: there is no bonus for tool calls, and rollouts without one are stored too.",
        "If the groups' median standard deviation is 0, replayed advantages are not divided by it.",
        "The authors' baseline also filters groups and uses Clip-Cov. The recipe adds Clip-Cov, but not that filter.",
    )

    replay_size: int | None = Field(None, ge=1)
    """N: the most rows of one replay, which starts once over 1.5 N qualify. By default a generation batch's rows."""
    baseline_size: int = Field(10_240, ge=1)
    """The group means that the median is taken over."""
    max_age: int = Field(5, ge=0)
    """τ: rows expire when they are this many batches older than the newest in store."""
    decay: float | None = Field(None, gt=0, le=1)
    """If set, a replayed advantage is the stored one times this, in place of the reward less the median."""
    coefficient: float = Field(1.0, gt=0)
    """λ: the final weight of the replayed rows."""
    warmup_batches: int = Field(300, ge=0)
    """The weight rises from 0 on a cosine, over this many generation batches."""
    max_buffer_tokens: BufferSize = 20_000_000

    _batch: int = PrivateAttr()
    _buffer: Buffer = PrivateAttr()
    _history: list[list[tuple[float, float]]] = PrivateAttr()

    def setup(self, run: Run) -> Needs:
        self.load_state_dict({"batch": 1, "buffer": {}, "history": []})
        needed = 1.5 * self._size(run)
        if (self.max_age + 2) * run.batch_prompts * (run.args.num_generations - 1) <= needed:
            raise UsageError(
                f"the store can never hold over {needed:g} good rows. Lower replay_size, or raise max_age."
            )
        run.explain_idle(f"the store never held over {needed:g} rows that beat the median; lower replay_size")
        return Needs(indexed_data=True, cost="training on a burst of stored rows")

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        survivors = self._recalibrated(run) if self._history else []
        if len(survivors) <= 1.5 * self._size(run):
            return groups
        self._buffer = Buffer(self.max_buffer_tokens)
        weight = replay_weight(self._batch, self.warmup_batches, self.coefficient)
        chosen = sorted(run.rng.choice(len(survivors), draw_size(len(survivors), self._size(run)), replace=False))
        rows = [survivors[i].replace(origin=run.name, weight=weight, kl_weight=0.0, objective=None) for i in chosen]
        run.count("rows_added", len(rows))
        run.log("weight", weight)
        return groups + [run.group(row.meta["prompt_id"], [row]) for row in rows]

    def end_step(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        for batch in [batch for batch in self._buffer if max(self._buffer) - batch > self.max_age]:
            self._buffer.remove(batch)
        while sum(map(len, self._history)) > self.baseline_size:
            del self._history[0]
        rewards = [group.total_rewards for group in drawn]
        if moments := [(fmean(values), stdev(values)) for values in rewards if len(values) > 1]:
            self._history.append(moments)
        good = [(g.prompt_id, row) for g in trained for row in g.fresh if row.mean_advantage > 0 and any(row.mask)]
        pairs = zip(good, run.stamped([row for _, row in good]), strict=True)
        # The median is of the rewards as drawn, and other plugins may have reshaped them since.
        raw = {(g.prompt_id, row.completion_ids): row.reward for g in drawn for row in g.rollouts}
        stored = [row.replace(reward=raw.get((i, row.completion_ids)), meta={"prompt_id": i}) for (i, _), row in pairs]
        self._buffer.add(self._batch, stored)
        self._buffer.report(run)
        self._batch += 1

    def state_dict(self) -> dict[str, Any]:
        return {"batch": self._batch, "buffer": dict(self._buffer), "history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batch, self._history = state["batch"], state["history"]
        self._buffer = Buffer(self.max_buffer_tokens, state=state["buffer"])

    def _size(self, run: Run) -> int:
        return self.replay_size or int(run.args.generation_batch_size)

    def _recalibrated(self, run: Run) -> list[Rollout]:
        stored = [row for rows in self._buffer.values() for row in rows]
        if self.decay is not None:
            return [row.scaled(self.decay) for row in stored]
        means, spreads = zip(*(pair for batch in self._history for pair in batch), strict=True)
        baseline, scale = median(means), 1.0 if run.args.scale_rewards == "none" else median(spreads) or 1.0
        gains = [(row, row.reward - baseline) for row in stored if row.reward is not None]
        return [row.replace(advantage=gain / (scale + 1e-6)) for row, gain in gains if gain > 0]
