"""SPEAR's buffer of recent above-average rollouts, and the baseline that they are compared with on replay."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median, stdev

from trl_ext import Buffer, Group, Rollout, Run

Moments = list[tuple[float, float]]
"""The mean and the standard deviation of each group's rewards in one batch."""


def replay_scale(spreads: Sequence[float], span: float) -> float:
    """Return the divisor for replayed advantages: the groups' median standard deviation, or `span` if that is tiny.

    Most groups may have equal rewards, or differ only by a small length penalty. A success divided by such a small
    standard deviation would dominate the batch.
    """
    typical = median(spreads)
    return typical if typical >= span / 10 else span


class GoodRows:
    """`buffer` holds the rollouts by batch number, and `history` holds the reward moments of recent batches."""

    def __init__(self, max_tokens: int, buffer: Mapping[int, Sequence[Rollout]], history: list[Moments]) -> None:
        self._max_tokens = max_tokens
        self.buffer, self.history = Buffer(max_tokens, state=buffer), history

    def forget_oldest(self, max_age: int, baseline_size: int) -> None:
        newest = max(self.buffer, default=0)
        for batch in list(self.buffer):
            if newest - batch > max_age:
                self.buffer.remove(batch)
        while sum(len(moments) for moments in self.history) > baseline_size:
            del self.history[0]

    def forget_rows(self) -> None:
        self.buffer = Buffer(self._max_tokens)

    def record_baseline(self, drawn: Sequence[Group]) -> None:
        rewards = [group.total_rewards for group in drawn]
        moments = [(fmean(values), stdev(values)) for values in rewards if len(values) > 1]
        if moments:
            self.history.append(moments)

    def store(self, batch: int, good: Sequence[tuple[int, Rollout]], drawn: Sequence[Group], run: Run) -> None:
        """Store rollouts with their log-probs. Each is given with its prompt's id.

        Other plugins' annotations apply only to this batch, so they are discarded. The reward is reset to its sampled
        value, because the baseline is computed from those values.
        """
        as_drawn = {row.id: row.reward for group in drawn for row in group.rollouts}
        stored = []
        for (prompt_id, _), row in zip(good, run.stamped([row for _, row in good]), strict=True):
            meta = {"prompt_id": prompt_id}
            stored.append(row.replace(reward=as_drawn.get(row.id), meta=meta, values={}, context_ids=None))
        self.buffer.add(batch, stored)

    def recalibrated(self, decay: float | None, standardise: bool) -> list[Rollout]:
        """Return the stored rollouts whose reward r exceeds the median group mean b, with r − b as their advantage.

        With `decay`, return every stored rollout instead, with its stored advantage multiplied by `decay`.
        """
        if not self.history:
            return []
        stored = [row for rows in self.buffer.values() for row in rows]
        if decay is not None:
            return [row.scaled(decay) for row in stored]
        means = [mean for batch in self.history for mean, _ in batch]
        spreads = [spread for batch in self.history for _, spread in batch]
        baseline = median(means)
        gains = [(row, row.reward - baseline) for row in stored if row.reward is not None and row.reward > baseline]
        if not gains:
            return []
        span = baseline + max(gain for _, gain in gains) - min(means)
        scale = replay_scale(spreads, span) if standardise else 1.0
        return [row.replace(advantage=gain / (scale + 1e-6)) for row, gain in gains]
