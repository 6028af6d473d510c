"""Passes without gradient, shared out over the ranks.

The policy's and the reference's log-probs on given rows, and those that the group sampler records as it goes.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from trl_ext.api.types import Group, LogProbs, Rollout, count_loss_tokens
from trl_ext.backend.records import Backend, ForwardOutput, Model
from trl_ext.fast.packing import (
    RolloutInput,
    count_padded_positions,
    plan_packed_passes,
    plan_padded_passes,
    plan_round_robin,
)
from trl_ext.models.forward import ForwardRunner, HeadCallback, find_row_with_image
from trl_ext.models.group_sampler import GroupSampler
from trl_ext.utils.packed import PackedValues, as_array, get_packed_field

LogProbArray = NDArray[np.float32]
"""`(2, T)`: the log-prob of each of a completion's tokens, and the entropy there."""


class InferenceModel(NamedTuple):
    """A model that is ready for passes without gradient."""

    model: Model
    is_tried: bool = True
    """Whether it has the policy's architecture, on which the shared prompt was tried."""
    vocabulary: int | None = None
    """Its number of tokens, if the policy's head is padded to more."""


def compute_log_probs(
    backend: Backend, forward: ForwardRunner, reader: InferenceModel, rows: Sequence[RolloutInput]
) -> list[LogProbArray]:
    """What the model makes of each row. Every rank gets all of it."""
    own: list[tuple[int, LogProbArray]] = []
    spare = find_row_with_image(rows)
    for members in plan_no_grad_passes(backend, forward, rows, reader.is_tried):
        output = run_no_grad_pass(backend, forward, reader, [rows[i] for i in members], spare)
        values = torch.stack([output.logps, output.entropy], dim=1).float().cpu().numpy()
        own += [(i, values[place, :, : len(rows[i].completion_ids)].copy()) for place, i in enumerate(members)]
    results = dict(backend.ranks.gather(own))
    return [results[i] for i in range(len(rows))]


def plan_no_grad_passes(
    backend: Backend, forward: ForwardRunner, rows: Sequence[RolloutInput], may_pack: bool = True
) -> list[list[int]]:
    """The indices of the rows in each of this rank's passes. All ranks have as many, and some may be empty."""
    ranks, most_rows = backend.ranks, backend.args.per_device_train_batch_size
    if may_pack and forward.can_pack(rows):
        plan = plan_packed_passes(rows, most_rows * max(count_padded_positions([row]) for row in rows), ranks.count)
    elif "dead_rows" in forward.paths:
        plan = plan_padded_passes(rows, most_rows, ranks.count)
    else:  # a model may tell which rows stand beside a row
        plan = plan_round_robin(
            [list(range(len(rows))[i : i + most_rows]) for i in range(0, len(rows), most_rows)], ranks.count
        )
    return plan[ranks.index]


def run_no_grad_pass(
    backend: Backend,
    forward: ForwardRunner,
    reader: InferenceModel,
    rows: Sequence[RolloutInput],
    spare: RolloutInput | None,
    at_head: HeadCallback | None = None,
) -> ForwardOutput:
    """One pass, even without rows, since sharded weights need every rank in every pass."""
    end = backend.generation.tokenizer.eos_token_id
    rows = rows or [RolloutInput((end,), (end,))]
    if reader.vocabulary is not None:
        rows = [_within(row, reader.vocabulary, end) for row in rows]
    paths = None if reader.is_tried else [name for name in ("one_pass_head",) if name in forward.paths]
    width = max(len(row.completion_ids) for row in rows)
    return forward.run(reader.model, rows, width, paths, spare=spare, at_head=at_head)


def _within(row: RolloutInput, vocabulary: int, end: int) -> RolloutInput:
    """The policy may sample one of the rows that pad its head. To a model without that row, it reads as an ending."""
    if max(row.completion_ids, default=0) < vocabulary:
        return row
    return row._replace(completion_ids=tuple(token if token < vocabulary else end for token in row.completion_ids))


_RECORDED_BATCHES = 16
"""How many batches' worth of the rows that plugins generate keep their records."""

CacheKey = tuple[Hashable, ...]


def make_cache_key(row: Rollout | RolloutInput) -> CacheKey:
    """All that the model reads of a row. Tokens count by their digests, so that a key keeps no copy of them."""
    row = RolloutInput.from_rollout(row) if isinstance(row, Rollout) else row
    turns = tuple((span, _digest(prompt)) for span, prompt in row.turns)
    return _digest(row.prompt_ids), _digest(row.completion_ids), row.left_pad, row.images, turns


def _digest(ids: Sequence[int]) -> int:
    return xxhash.xxh3_128_intdigest(as_array(ids, np.int64).data)


class LogProbStore:
    """What is known for one batch. It is keyed by tokens, on which alone a row's log-probs depend."""

    def __init__(self, backend: Backend, forward: ForwardRunner, batch: int) -> None:
        self._backend, self._forward = backend, forward
        self._sampler = GroupSampler(backend, batch)
        self._computed: dict[CacheKey, LogProbs] = {}
        self.recorded: dict[CacheKey, LogProbs] = {}
        """What the group sampler has sampled, on any rank."""

    def get(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        """The policy's, from the sampler's records where it has them."""
        rows = [RolloutInput.from_rollout(rollout) for rollout in rollouts]
        if temperature is not None and temperature != self._backend.policy.temperature:
            results = self._compute(rows, reference=False, temperature=temperature)
        else:
            keys = list(map(make_cache_key, rows))
            self._read({key: row for key, row in zip(keys, rows, strict=True) if key not in self.recorded})
            results = [self.recorded[key] if key in self.recorded else self._computed[key] for key in keys]
        return [_without_tool_results(result, rollout) for result, rollout in zip(results, rollouts, strict=True)]

    def get_or_use_reported(
        self, rollouts: Sequence[Rollout], reported: Sequence[PackedValues | None]
    ) -> list[LogProbs]:
        """As `of`, but a row not yet read takes its `reported` log-probs, if all are known, and no entropy."""
        results: dict[int, LogProbs] = {}
        for i, (row, logps) in enumerate(zip(rollouts, reported, strict=True)):
            is_whole = logps is not None and row.episode is None and np.isfinite(logps.array).all()
            if is_whole and make_cache_key(row) not in self._computed:
                results[i] = LogProbs(cast(Any, logps), ())
        others = iter(self.get([row for i, row in enumerate(rollouts) if i not in results], None))
        return [results[i] if i in results else next(others) for i in range(len(rollouts))]

    def compute_policy(self, rows: Sequence[RolloutInput]) -> list[LogProbs]:
        """The policy's, from the training path, whose rounding a ratio's denominator should share."""
        keys = list(map(make_cache_key, rows))
        self._read(dict(zip(keys, rows, strict=True)))
        return [self._computed[key] for key in keys]

    def compute_reference(self, rows: Sequence[RolloutInput]) -> list[LogProbs]:
        return self._compute(rows, reference=True)

    def clear(self) -> None:
        self._computed, self.recorded = {}, {}

    def evict_oldest(self, but: set[CacheKey]) -> None:
        """A plugin may sample the whole dataset within one batch. What is forgotten can be computed again."""
        others = [key for key in self.recorded if key not in but]
        for key in others[: -_RECORDED_BATCHES * self._backend.args.generation_batch_size]:
            del self.recorded[key]

    def sampled_entropy(self, groups: Sequence[Group]) -> float | None:
        """The mean entropy over these drawn groups' tokens, as TRL's `entropy` is, if the sampler recorded it."""
        rollouts = [rollout for group in groups for rollout in group.rollouts if count_loss_tokens(rollout)]
        total = 0.0
        for rollout in rollouts:
            record = self.recorded.get(make_cache_key(rollout))
            if record is None:
                return None
            total += float(get_packed_field(record, "entropy").array.sum(dtype=np.float64))
        return total / sum(row.length for row in rollouts) if rollouts else None

    @property
    def sampler(self) -> GroupSampler | None:
        """The group sampler, if that path is on."""
        return self._sampler if "group_sampler" in self._forward.paths else None

    def gather_records(self, own: Sequence[Rollout]) -> None:
        """Give every rank what the group sampler has recorded of the rows that each has just made."""
        if self.sampler is not None:
            pairs = zip(own, self.sampler.pop_records(own), strict=True)
            self.recorded.update(
                self._backend.ranks.gather([(make_cache_key(row), record) for row, record in pairs if record])
            )

    def _read(self, rows: dict[CacheKey, RolloutInput]) -> None:
        """Run the policy on those of the rows that it has not yet read."""
        missing = {key: row for key, row in rows.items() if key not in self._computed}
        self._computed.update(zip(missing, self._compute(list(missing.values()), reference=False), strict=True))

    def _compute(
        self, rows: Sequence[RolloutInput], reference: bool, temperature: float | None = None
    ) -> list[LogProbs]:
        if not rows:
            return []
        policy = self._backend.policy
        with policy.no_grad_model(reference) as model, policy.use_temperature(temperature, model):
            results = compute_log_probs(self._backend, self._forward, InferenceModel(model), rows)
        return [LogProbs(logps, entropy) for logps, entropy in results]


def policy_token_mask(rollout: Rollout) -> NDArray[np.bool_]:
    """Which of the completion's tokens the policy wrote."""
    tokens = len(rollout.completion_ids)
    return (
        np.ones(tokens, np.bool_)
        if rollout.episode is None
        else as_array(rollout.episode.policy_mask(tokens), np.bool_)
    )


def _without_tool_results(result: LogProbs, rollout: Rollout) -> LogProbs:
    """With 0 on the tokens that the policy did not write, so that no sum counts them."""
    if rollout.episode is None:
        return result
    logps, entropy = np.where(
        policy_token_mask(rollout),
        [get_packed_field(result, "logps").array, get_packed_field(result, "entropy").array],
        0,
    )
    return LogProbs(logps, entropy)
