"""Log-probs from no-grad forward passes.

`LogProbStore` gives the log-probs of the policy and of the reference model, and caches the policy's for one batch.
`compute_log_probs` runs any model on a list of rollouts, with the work spread over the ranks.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from trl_ext.api.types import Group, LogProbs, Rollout, count_loss_tokens
from trl_ext.backend.facade import Backend
from trl_ext.backend.records import ForwardOutput, Model
from trl_ext.fast.packing import (
    RolloutInput,
    count_padded_positions,
    plan_packed_passes,
    plan_padded_passes,
    plan_round_robin,
)
from trl_ext.models.candidates import CandidateScorer
from trl_ext.models.forward import ForwardRunner, HeadCallback, find_input_with_image
from trl_ext.models.group_sampler import GroupSampler
from trl_ext.utils.packed import PackedValues, RaggedIds, as_array, get_packed_field, pack_floats

CacheKey = tuple[Hashable, ...]
LogProbArray = NDArray[np.float32]
"""`(2, T)`: the log-prob of each completion token, and the entropy at that token.

With candidate sets there is a third row: the log-mass of each token's set, or 0 where a token has none.
"""

_MAX_RECORDED_BATCHES = 16
"""The sampler's records of plugins' rollouts are kept for at most this many generation batches' worth of rollouts."""


class LogProbStore:
    """The log-probs of one batch, cached by the tokens and images that they depend on.

    The policy's log-probs have two sources: those *recorded* by the group sampler as it samples, and those *computed*
    by a forward pass. Every rank must call each method that may run a model, with the same arguments.
    """

    def __init__(self, backend: Backend, forward: ForwardRunner, batch_number: int) -> None:
        self._backend, self._forward = backend, forward
        self._sampler = GroupSampler(backend, forward.sampler, batch_number)
        self._computed: dict[CacheKey, LogProbs] = {}
        self.recorded: dict[CacheKey, LogProbs] = {}
        """What the group sampler recorded, on any rank."""

    @property
    def sampler(self) -> GroupSampler | None:
        """The group sampler, or None if that fast path is off."""
        return self._sampler if "group_sampler" in self._forward.paths else None

    def get(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        """Return the policy's log-probs and entropy, with 0 on tool results. Recorded ones are used where they exist.

        A `temperature` of None is the run's. Results at any other temperature are not cached.
        """
        inputs = [RolloutInput.from_rollout(rollout) for rollout in rollouts]
        if temperature is not None and temperature != self._backend.policy.temperature:
            results = self._compute(inputs, reference=False, temperature=temperature)
        else:
            keys = list(map(make_cache_key, inputs))
            self._fill_cache({key: item for key, item in zip(keys, inputs, strict=True) if key not in self.recorded})
            results = [self.recorded[key] if key in self.recorded else self._computed[key] for key in keys]
        return [_zero_tool_results(result, rollout) for result, rollout in zip(results, rollouts, strict=True)]

    def get_or_use_reported(
        self, rollouts: Sequence[Rollout], reported: Sequence[PackedValues | None]
    ) -> list[LogProbs]:
        """Like `get`, but use the log-probs that vLLM `reported` where that saves a forward pass.

        They are used for a single-turn rollout that has no computed log-probs yet, if all of them are finite. Such a
        result has no entropy.
        """
        results: dict[int, LogProbs] = {}
        for i, (rollout, logps) in enumerate(zip(rollouts, reported, strict=True)):
            is_usable = logps is not None and rollout.episode is None and np.isfinite(logps.array).all()
            if is_usable and make_cache_key(rollout) not in self._computed:
                results[i] = LogProbs(cast(Any, logps), ())
        remaining = iter(self.get([rollout for i, rollout in enumerate(rollouts) if i not in results], None))
        return [results[i] if i in results else next(remaining) for i in range(len(rollouts))]

    def compute_policy(self, inputs: Sequence[RolloutInput]) -> list[LogProbs]:
        """Return the policy's log-probs from a forward pass, and never from the sampler's records.

        Use it for old log-probs. The denominator of an importance ratio should be rounded as the training pass is.
        """
        keys = list(map(make_cache_key, inputs))
        self._fill_cache(dict(zip(keys, inputs, strict=True)))
        return [self._computed[key] for key in keys]

    def compute_with_log_mass(
        self, inputs: Sequence[RolloutInput], candidates: Sequence[RaggedIds | None], reference: bool = False
    ) -> list[tuple[PackedValues, PackedValues | None]]:
        """Return each input's log-probs from a forward pass, and the log-mass of its candidate sets if it has any."""
        if not any(candidates):
            results = self._compute(inputs, reference=True) if reference else self.compute_policy(inputs)
            return [(get_packed_field(result, "logps"), None) for result in results]
        with self._backend.policy.no_grad_model(reference) as model:
            arrays = compute_log_probs(self._backend, self._forward, InferenceModel(model), inputs, candidates)
        if not reference:
            self._computed.update(zip(map(make_cache_key, inputs), (LogProbs(*a[:2]) for a in arrays), strict=True))
        pairs = zip(arrays, candidates, strict=True)
        return [(pack_floats(logps), pack_floats(log_mass) if sets else None) for (logps, _, log_mass), sets in pairs]

    def sampled_entropy(self, groups: Sequence[Group]) -> float | None:
        """Return the mean entropy over these sampled groups' tokens, as TRL's `entropy` metric defines it.

        The result is None unless the group sampler recorded every rollout that is not fully masked.
        """
        rollouts = [rollout for group in groups for rollout in group.rollouts if count_loss_tokens(rollout)]
        total = 0.0
        for rollout in rollouts:
            record = self.recorded.get(make_cache_key(rollout))
            if record is None:
                return None
            total += float(get_packed_field(record, "entropy").array.sum(dtype=np.float64))
        return total / sum(rollout.length for rollout in rollouts) if rollouts else None

    def gather_records(self, local_rollouts: Sequence[Rollout]) -> None:
        """Collect the group sampler's records of the rollouts just sampled. Every rank must call this, with its own."""
        if self.sampler is not None:
            pairs = zip(local_rollouts, self.sampler.pop_records(local_rollouts), strict=True)
            local_records = [(make_cache_key(rollout), record) for rollout, record in pairs if record]
            self.recorded.update(self._backend.ranks.gather(local_records))

    def evict_oldest(self, keep: set[CacheKey]) -> None:
        """Drop the oldest records beyond the limit, except those in `keep`. A forward pass can compute them again.

        The limit is needed because a plugin may sample the whole dataset within one batch.
        """
        evictable = [key for key in self.recorded if key not in keep]
        for key in evictable[: -_MAX_RECORDED_BATCHES * self._backend.args.generation_batch_size]:
            del self.recorded[key]

    def clear(self) -> None:
        """Drop all cached log-probs. Call this when the policy's weights have changed."""
        self._computed, self.recorded = {}, {}

    def _fill_cache(self, inputs: dict[CacheKey, RolloutInput]) -> None:
        """Run the policy on those of the inputs that have no computed log-probs yet."""
        missing = {key: item for key, item in inputs.items() if key not in self._computed}
        self._computed.update(zip(missing, self._compute(list(missing.values()), reference=False), strict=True))

    def _compute(
        self, inputs: Sequence[RolloutInput], reference: bool, temperature: float | None = None
    ) -> list[LogProbs]:
        if not inputs:
            return []
        policy = self._backend.policy
        with policy.no_grad_model(reference) as model, policy.use_temperature(temperature, model):
            results = compute_log_probs(self._backend, self._forward, InferenceModel(model), inputs)
        return [LogProbs(logps, entropy) for logps, entropy in results]


def make_cache_key(rollout: Rollout | RolloutInput) -> CacheKey:
    """Return a key for everything that the model sees of a rollout. Token ids are hashed, to keep the key small."""
    item = RolloutInput.from_rollout(rollout) if isinstance(rollout, Rollout) else rollout
    turns = tuple((span, _digest_ids(prompt_ids)) for span, prompt_ids in item.turns)
    return _digest_ids(item.prompt_ids), _digest_ids(item.completion_ids), item.left_pad, item.images, turns


def _digest_ids(ids: Sequence[int]) -> int:
    return xxhash.xxh3_128_intdigest(as_array(ids, np.int64).data)


def policy_token_mask(rollout: Rollout) -> NDArray[np.bool_]:
    """Return a mask over the completion that is true on the policy's tokens, and false on tool results."""
    length = len(rollout.completion_ids)
    if rollout.episode is None:
        return np.ones(length, np.bool_)
    return as_array(rollout.episode.policy_mask(length), np.bool_)


def _zero_tool_results(result: LogProbs, rollout: Rollout) -> LogProbs:
    """Return the result with 0 on the tokens that the policy did not write, so that no sum counts them."""
    if rollout.episode is None:
        return result
    values = [get_packed_field(result, "logps").array, get_packed_field(result, "entropy").array]
    logps, entropy = np.where(policy_token_mask(rollout), values, 0)
    return LogProbs(logps, entropy)


# No-grad forward passes of any model


class InferenceModel(NamedTuple):
    """A model that is ready for no-grad forward passes."""

    model: Model
    supports_packing: bool = True
    """Whether its inputs may be packed. The self-test validates packing only on the policy's architecture."""
    vocab_size: int | None = None
    """Its vocabulary size, if that is smaller than the policy's, whose head then has padding rows."""


def compute_log_probs(
    backend: Backend,
    forward: ForwardRunner,
    model: InferenceModel,
    inputs: Sequence[RolloutInput],
    candidates: Sequence[RaggedIds | None] = (),
) -> list[LogProbArray]:
    """Return the model's log-probs and entropy on each input. Every rank must call this, and gets all the results."""
    local_results: list[tuple[int, LogProbArray]] = []
    image_input = find_input_with_image(inputs)
    for indices in plan_no_grad_passes(backend, forward, inputs, model.supports_packing):
        scorer = CandidateScorer([candidates[i] for i in indices]) if candidates else None
        output = run_no_grad_pass(backend, forward, model, [inputs[i] for i in indices], image_input, None, scorer)
        log_mass = [] if scorer is None else [output.logps - scorer.normalize(output.logps)]
        values = torch.stack([output.logps, output.entropy, *log_mass], dim=1).float().cpu().numpy()
        local_results += [(i, values[row, :, : len(inputs[i].completion_ids)].copy()) for row, i in enumerate(indices)]
    results = dict(backend.ranks.gather(local_results))
    return [results[i] for i in range(len(inputs))]


def plan_no_grad_passes(
    backend: Backend, forward: ForwardRunner, inputs: Sequence[RolloutInput], may_pack: bool = True
) -> list[list[int]]:
    """Return the indices of the inputs in each of this rank's passes.

    All ranks get equally many passes, so some passes may be empty.
    """
    ranks, batch_size = backend.ranks, backend.args.per_device_train_batch_size
    if may_pack and forward.can_pack(inputs):
        max_positions = batch_size * max(count_padded_positions([item]) for item in inputs)
        plan = plan_packed_passes(inputs, max_positions, ranks.count)
    elif "dead_rows" in forward.paths:
        plan = plan_padded_passes(inputs, batch_size, ranks.count)
    else:  # Keep the order: the model's output on one input may depend on the others in its pass.
        chunks = [list(range(len(inputs))[i : i + batch_size]) for i in range(0, len(inputs), batch_size)]
        plan = plan_round_robin(chunks, ranks.count)
    return plan[ranks.index]


def run_no_grad_pass(
    backend: Backend,
    forward: ForwardRunner,
    model: InferenceModel,
    inputs: Sequence[RolloutInput],
    image_input: RolloutInput | None,
    head_callback: HeadCallback | None = None,
    head_observer: HeadCallback | None = None,
) -> ForwardOutput:
    """Run one pass. With no inputs it runs a dummy, since sharded weights need every rank in every pass.

    The last three arguments are as in `ForwardRunner.run`.
    """
    eos_id = backend.generation.tokenizer.eos_token_id
    inputs = inputs or [RolloutInput((eos_id,), (eos_id,))]
    if model.vocab_size is not None:
        inputs = [_replace_unknown_tokens(item, model.vocab_size, eos_id) for item in inputs]
    paths = None if model.supports_packing else [name for name in ("one_pass_head",) if name in forward.paths]
    width = max(len(item.completion_ids) for item in inputs)
    return forward.run(model.model, inputs, width, paths, False, image_input, head_callback, head_observer)


def _replace_unknown_tokens(item: RolloutInput, vocab_size: int, eos_id: int) -> RolloutInput:
    """Replace completion tokens beyond `vocab_size` with EOS. The policy may sample one of its head's padding rows."""
    if max(item.completion_ids, default=0) < vocab_size:
        return item
    completion_ids = tuple(token if token < vocab_size else eos_id for token in item.completion_ids)
    return item._replace(completion_ids=completion_ids)
