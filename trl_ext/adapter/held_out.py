"""Samples and scores prompts outside training, without disturbing it."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trl_ext.patching import patched
from trl_ext.types import Group, Request

_FIRST_BATCH = 2**40
"""The sampler's draws are keyed by a batch's number. No training run counts this far."""


def sample_groups(
    trainer: Any, rows: Sequence[Mapping[str, Any]], samples: int, temperature: float | None, at_once: int, key: int = 0
) -> list[Group]:
    """A scored group for each row, drawn `at_once` completions to a rank. A temperature of 0 is greedy.

    The draws depend on the run's seed and on `key`, so that runs which share a seed meet the same luck.
    """
    services = trainer._services.apart(_FIRST_BATCH + key, at_once)
    with _evaluating(trainer, temperature, key):
        drawn = services.generate([Request(row["prompt"]) for row in rows for _ in range(samples)])
        groups = [Group(i, row, tuple(drawn[i * samples : (i + 1) * samples])) for i, row in enumerate(rows)]
        scored: list[Group] = services.score(groups)
    return scored


@contextmanager
def _evaluating(trainer: Any, temperature: float | None, key: int) -> Iterator[None]:
    changes: dict[str, Any] = {}
    if temperature is not None and not trainer.use_vllm:
        settings = trainer.generation_kwargs | {"temperature": temperature}
        if not temperature:
            settings = {k: v for k, v in settings.items() if k not in ("temperature", "top_k", "top_p", "min_p")}
            settings["do_sample"] = False
        changes = {"generation_kwargs": settings, "generation_config": type(trainer.generation_config)(**settings)}
    device, modes = trainer.accelerator.device, {module: module.training for module in trainer.model.modules()}
    devices = [] if device.type == "cpu" else [device]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # which a reward function may draw from
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"), patched(trainer, **changes):
        parts = [trainer.args.seed % 2**32, key, trainer.accelerator.process_index]
        seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
        (torch.get_device_module(device) if devices else torch.default_generator).manual_seed(seed)
        trainer.model.eval()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for module, mode in modes.items():
                module.training = mode
