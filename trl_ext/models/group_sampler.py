"""The group sampler, in the place of a model's `generate`, and the log-probs that it records on the way."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_ext.api.episodes import Ids
from trl_ext.api.types import LogProbs, Rollout
from trl_ext.backend.records import Backend
from trl_ext.fast.kv_cache import KVCache
from trl_ext.fast.sampler import SamplingSettings, sample_completions
from trl_ext.kernels import pad_rows


class GroupSampler:
    """Its draws are keyed by the seed, the batch, the order of its calls, and a row's place over all ranks."""

    def __init__(self, backend: Backend, batch: int) -> None:
        self._backend = backend
        self._keys = np.random.default_rng([backend.args.seed % 2**32, batch])
        self._samples: dict[Ids, list[tuple[Ids, LogProbs]]] = defaultdict(list)
        """What this rank has sampled after each context."""

    def __call__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        generation_config: Any,
        budgets: Sequence[int] | None = None,
        cache: KVCache | None = None,
        temperatures: Sequence[float | None] = (),
        **_: Any,
    ) -> Tensor:
        """As `generate`. `budgets` and `cache` are those of `sample_completions`. Of `temperatures`, None is the run's."""
        model = self._backend.policy.model
        padded = input_ids.masked_fill(attention_mask == 0, -1).cpu()
        contexts = [tuple(ids[ids >= 0].tolist()) for ids in padded]
        key, first_row = self._meet(len(contexts))
        settings = SamplingSettings.from_generation_config(model, generation_config)
        own = tuple(settings.temperature if temperature is None else temperature for temperature in temperatures)
        samples = sample_completions(
            model, contexts, replace(settings, row_temperatures=own), key, first_row, budgets, cache
        )
        for context, result in zip(contexts, samples, strict=True):
            self._samples[context].append(result)
        pad = self._backend.generation.tokenizer.pad_token_id
        completions = pad_rows([ids for ids, _ in samples], pad, dtype=torch.int64, device=input_ids.device)
        return torch.cat([input_ids, completions], dim=1)

    def generate_dummy(self) -> None:
        self._meet(0)

    def pop_records(self, rollouts: Sequence[Rollout]) -> list[LogProbs | None]:
        """What was recorded of these rows of this rank, with 0 on tools' results. All else is forgotten."""
        records = [self._record(rollout) for rollout in rollouts]
        self._samples.clear()
        return records

    def _meet(self, rows: int) -> tuple[int, int]:
        """The key of this call, and the number of this rank's first row in it."""
        ranks = self._backend.ranks
        return int(self._keys.integers(2**63)), sum(ranks.gather([rows])[: ranks.index])

    def _record(self, rollout: Rollout) -> LogProbs | None:
        """None unless every turn was sampled after just what stands before it. A turn may have been cut since."""
        logps, entropy = [0.0] * len(rollout.completion_ids), [0.0] * len(rollout.completion_ids)
        for start, end in rollout.episode.spans if rollout.episode else [(0, len(logps))]:
            turn = rollout.completion_ids[start:end]
            samples = self._samples.get(rollout.prompt_ids + rollout.completion_ids[:start], [])
            record = next((record for ids, record in samples if ids[: len(turn)] == turn), None)
            if record is None:
                return None
            logps[start:end], entropy[start:end] = record.logps[: len(turn)], record.entropy[: len(turn)]
        return LogProbs(tuple(logps), tuple(entropy))
