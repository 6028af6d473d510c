"""A temperature for each row of one call of transformers' `generate`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import transformers
from torch import Tensor

from trl_ext.errors import UsageError
from trl_ext.fast.sampler import apply_temperatures
from trl_ext.utils.patching import patch_attributes


def check_per_request_temperatures(trainer: Any) -> None:
    """Without vLLM, only plain sampling lets rows differ in their temperatures."""
    config = trainer.generation_config
    if trainer.args.use_transformers_continuous_batching:
        raise UsageError(
            "A request's own temperature does not work with use_transformers_continuous_batching. Unset that."
        )
    if not config.do_sample or (config.num_beams or 1) > 1:
        raise UsageError(
            "A request's own temperature needs plain sampling. Take do_sample and num_beams out of generation_kwargs."
        )


def use_per_row_temperatures(trainer: Any, temperatures: Sequence[float | None]) -> AbstractContextManager[None]:
    """Within it, the model's `generate` samples each of this rank's rows at its own. None keeps the run's."""
    model, usual = trainer.accelerator.unwrap_model(trainer.model), trainer.generation_config.temperature or 1.0
    own = [usual if temperature is None else temperature for temperature in temperatures]

    def temper(_: Tensor, scores: Tensor) -> Tensor:
        """`generate` calls it after its penalties, and goes on to divide by the run's temperature and to filter."""
        return apply_temperatures(scores, scores.new_tensor(own)) * usual

    return patch_attributes(
        model, generate=partial(model.generate, logits_processor=transformers.LogitsProcessorList([temper]))
    )
