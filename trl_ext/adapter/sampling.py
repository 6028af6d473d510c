"""Puts the group sampler in the place of `model.generate`, so that TRL does all else around it as usual."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_ext.adapter.ranks import Ranks
from trl_ext.fast.packing import Row
from trl_ext.fast.sampler import Settings, sample
from trl_ext.kernels import pad_rows
from trl_ext.patching import patched
from trl_ext.types import LogProbs


def with_budget(trainer: Any, tokens: int | None) -> AbstractContextManager[None]:
    """Sample this many new tokens at most, in place of `max_completion_length`."""
    if tokens is None:
        return nullcontext()
    if trainer.use_vllm:
        return patched(trainer.vllm_generation, max_completion_length=tokens)
    return patched(trainer.generation_config, max_new_tokens=tokens)


class Sampling:
    """The sampler's calls for one generation batch. They are keyed by the seed, the batch and their own order."""

    def __init__(self, trainer: Any, batch: int) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self._keys = np.random.default_rng([trainer.args.seed % 2**32, batch])
        self.recorded: dict[Row, LogProbs] = {}
        """What was sampled on any rank."""

    def installed(self) -> AbstractContextManager[None]:
        if "group_sampler" not in self._trainer.fast_paths:
            return nullcontext()
        return patched(self._trainer.accelerator.unwrap_model(self._trainer.model), generate=self._generate)

    def _generate(self, input_ids: Tensor, attention_mask: Tensor, generation_config: Any, **_: Any) -> Tensor:
        model = self._trainer.accelerator.unwrap_model(self._trainer.model)
        pairs = zip(input_ids.cpu(), attention_mask.bool().cpu(), strict=True)
        prompts = [tuple(ids[mask].tolist()) for ids, mask in pairs]
        key, first_row = int(self._keys.integers(2**63)), self._ranks.index * len(prompts)
        samples = sample(model, prompts, Settings.of(model, generation_config), key, first_row)
        own = [(Row(prompt, ids), record) for prompt, (ids, record) in zip(prompts, samples, strict=True)]
        self.recorded.update(self._ranks.gather(own))
        pad = self._trainer._tokenizer.pad_token_id
        completions = pad_rows([ids for ids, _ in samples], pad, dtype=torch.int64, device=input_ids.device)
        return torch.cat([input_ids, completions], dim=1)
