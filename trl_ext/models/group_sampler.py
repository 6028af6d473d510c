"""The fast path `group_sampler`: a replacement for the model's `generate` that records log-probs as it samples.

The sampling loop is in `fast/sampler.py`. This module seeds it, and keeps its log-probs for `LogProbStore`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.api.episodes import Ids
from trl_ext.api.types import LogProbs, Rollout
from trl_ext.backend.facade import Backend
from trl_ext.fast.sampler import Sampler
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.fast.scheduler import Scheduler
from trl_ext.kernels import pad_rows
from trl_ext.pipeline.batch import split_evenly
from trl_ext.utils.devices import upload


class GroupSampler:
    """Samples the completions of one batch. Every rank must take part in each call.

    A completion's random numbers depend only on the run's seed, the batch number, how many calls came before, and the
    completion's index over all ranks.
    """

    def __init__(self, backend: Backend, sampler: Sampler, batch_number: int) -> None:
        self._backend, self._sampler = backend, sampler
        self._key_generator = np.random.default_rng([backend.args.seed % 2**32, batch_number])
        self._samples: dict[Ids, list[tuple[Ids, LogProbs]]] = defaultdict(list)
        """For each context, the tokens that this rank has sampled after it, with their log-probs."""

    def __call__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        generation_config: Any,
        budgets: Sequence[int] | None = None,
        keep_cache: bool = False,
        temperatures: Sequence[float | None] = (),
        **_: Any,
    ) -> Tensor:
        """Return `input_ids` with a sampled completion after each row, as transformers' `generate` does.

        Args:
            budgets: For each row, a further limit on its new tokens.
            keep_cache: Whether to keep the KV cache for the episodes' next turn, until `release` is called.
            temperatures: For each row, its temperature, or None for that of `generation_config`.
        """
        policy = self._backend.policy
        padded = input_ids.masked_fill(attention_mask == 0, -1).cpu()
        contexts = [tuple(ids[ids >= 0].tolist()) for ids in padded]
        key, first_row = self._start_call(len(contexts))
        settings = SamplingSettings.from_generation_config(policy.model, generation_config)
        row_temperatures = tuple(settings.temperature if value is None else value for value in temperatures)
        with policy.autocast():
            samples = self._sampler.sample(contexts, settings, key, first_row, budgets, row_temperatures, keep_cache)
        for context, sample in zip(contexts, samples, strict=True):
            self._samples[context].append(sample)
        pad_id = self._backend.generation.tokenizer.pad_token_id
        completions = pad_rows([ids for ids, _ in samples], pad_id, dtype=torch.int64)
        return torch.cat([input_ids, upload(completions, input_ids.device)], dim=1)

    def sample_until(
        self, contexts: Sequence[Ids], budgets: Sequence[int], is_enough: Callable[[NDArray[np.bool_]], bool]
    ) -> list[tuple[Ids, LogProbs]]:
        """Sample after the contexts of all ranks, and return the tokens so far once `is_enough` says so.

        Between chunks of steps, `is_enough` is told which completions have ended. A context that was still waiting for
        room in the cache gets no tokens.
        """
        backend, ranks = self._backend, self._backend.ranks
        local = split_evenly(range(len(contexts)), ranks.count)[ranks.index]
        key, first_row = self._start_call(len(local))
        settings = SamplingSettings.from_generation_config(backend.policy.model, backend.generation.config)
        has_stopped, samples = False, []

        def should_stop(scheduler: Scheduler | None) -> bool:
            nonlocal has_stopped
            ranks.sync_errors()
            has_ended = np.ones(len(local), np.bool_) if scheduler is None else scheduler.list_ended()
            ended_anywhere = np.concatenate(ranks.gather([has_ended]))
            has_stopped = bool(ended_anywhere.all() or is_enough(ended_anywhere))
            return has_stopped

        with backend.weights.gather(), ranks.propagate_errors(), backend.policy.autocast():
            if local:
                own_contexts, own_budgets = [contexts[i] for i in local], [budgets[i] for i in local]
                samples = self._sampler.sample(
                    own_contexts, settings, key, first_row, own_budgets, (), False, should_stop
                )
            while not has_stopped:  # the other ranks are still sampling
                should_stop(None)
        return ranks.gather(samples)

    def generate_dummy(self) -> None:
        """Take part in a call for which this rank has nothing to sample."""
        self._start_call(0)

    def release(self) -> None:
        """Free the KV cache."""
        self._sampler.release()

    def pop_records(self, rollouts: Sequence[Rollout]) -> list[LogProbs | None]:
        """Return the recorded log-probs of each of this rank's rollouts, and then forget all that was recorded."""
        records = [self._find_record(rollout) for rollout in rollouts]
        self._samples.clear()
        return records

    def _start_call(self, num_rows: int) -> tuple[int, int]:
        """Return the call's random key, and the index of this rank's first row among the rows of all ranks."""
        ranks = self._backend.ranks
        ranks.sync_errors()
        return int(self._key_generator.integers(2**63)), sum(ranks.gather([num_rows])[: ranks.index])

    def _find_record(self, rollout: Rollout) -> LogProbs | None:
        """Put together the rollout's log-probs from those of its turns, with 0 on tool results.

        The result is None unless each turn was sampled after exactly the tokens that precede it in the rollout. A turn
        may have been cut short since it was sampled.
        """
        logps, entropy = [0.0] * len(rollout.completion_ids), [0.0] * len(rollout.completion_ids)
        for start, end in rollout.episode.spans if rollout.episode else [(0, len(logps))]:
            turn = rollout.completion_ids[start:end]
            samples = self._samples.get(rollout.prompt_ids + rollout.completion_ids[:start], [])
            record = next((record for ids, record in samples if ids[: len(turn)] == turn), None)
            if record is None:
                return None
            logps[start:end], entropy[start:end] = record.logps[: len(turn)], record.entropy[: len(turn)]
        return LogProbs(tuple(logps), tuple(entropy))
