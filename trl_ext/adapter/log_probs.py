"""The policy's and the reference's log-probs on given rows, and those that the group sampler records as it goes."""

from collections.abc import Sequence

from trl_ext.adapter.forward import Forward
from trl_ext.adapter.protocol import Backend
from trl_ext.adapter.reading import read
from trl_ext.adapter.sampling import GroupSampler
from trl_ext.fast.packing import Row
from trl_ext.types import Group, LogProbs, Rollout

_RECORDED_BATCHES = 16
"""How many batches' worth of the rows that plugins generate keep their records."""


class LogProbStore:
    """What is known for one batch. It is keyed by tokens, on which alone a row's log-probs depend."""

    def __init__(self, backend: Backend, forward: Forward, batch: int) -> None:
        self._backend, self._forward = backend, forward
        self._sampler = GroupSampler(backend, batch)
        self._computed: dict[Row, LogProbs] = {}
        self.recorded: dict[Row, LogProbs] = {}
        """What the group sampler has sampled, on any rank."""

    def of(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        """The policy's, from the sampler's records where it has them."""
        rows = [Row.of(rollout) for rollout in rollouts]
        if temperature is not None and temperature != self._backend.policy.temperature:
            with self._backend.policy.at_temperature(temperature):
                results = self._compute(rows, reference=False)
        else:
            computed = iter(self.of_policy([row for row in rows if row not in self.recorded]))
            results = [self.recorded[row] if row in self.recorded else next(computed) for row in rows]
        return [_without_tool_results(result, rollout) for result, rollout in zip(results, rollouts, strict=True)]

    def of_policy(self, rows: Sequence[Row]) -> list[LogProbs]:
        """The policy's, from the training path, whose rounding a ratio's denominator should share."""
        missing = [row for row in dict.fromkeys(rows) if row not in self._computed]
        self._computed.update(zip(missing, self._compute(missing, reference=False), strict=True))
        return [self._computed[row] for row in rows]

    def of_reference(self, rows: Sequence[Row]) -> list[LogProbs]:
        return self._compute(rows, reference=True)

    def forget(self) -> None:
        self._computed, self.recorded = {}, {}

    def forget_oldest(self, but: set[Row]) -> None:
        """A plugin may sample the whole dataset within one batch. What is forgotten can be computed again."""
        others = [row for row in self.recorded if row not in but]
        for row in others[: -_RECORDED_BATCHES * self._backend.args.generation_batch_size]:
            del self.recorded[row]

    def sampled_entropy(self, groups: Sequence[Group]) -> float | None:
        """The mean entropy over these drawn groups' tokens, as TRL's `entropy` is, if the sampler recorded it."""
        rollouts = [rollout for group in groups for rollout in group.rollouts if any(rollout.mask)]
        records = [self.recorded.get(Row.of(rollout)) for rollout in rollouts]
        if not records or None in records:
            return None
        return sum(sum(record.entropy) for record in records if record) / sum(row.length for row in rollouts)

    @property
    def sampler(self) -> GroupSampler | None:
        """The group sampler, if that path is on."""
        return self._sampler if "group_sampler" in self._forward.paths else None

    def share_records(self, own: Sequence[Rollout]) -> None:
        """Give every rank what the group sampler has recorded of the rows that each has just made."""
        if self.sampler is not None:
            pairs = zip(own, self.sampler.take_records(own), strict=True)
            self.recorded.update(self._backend.ranks.gather([(Row.of(row), record) for row, record in pairs if record]))

    def _compute(self, rows: Sequence[Row], reference: bool) -> list[LogProbs]:
        results = read(self._backend, self._forward, rows, reference)
        return [LogProbs(tuple(logps.tolist()), tuple(entropy.tolist())) for logps, entropy in results]


def _without_tool_results(result: LogProbs, rollout: Rollout) -> LogProbs:
    """With 0 on the tokens that the policy did not write, so that no sum counts them."""
    if rollout.episode is None:
        return result
    written = rollout.episode.written(len(rollout.completion_ids))

    def own(values: Sequence[float]) -> tuple[float, ...]:
        return tuple(value if is_written else 0.0 for value, is_written in zip(values, written, strict=True))

    return LogProbs(own(result.logps), own(result.entropy))
