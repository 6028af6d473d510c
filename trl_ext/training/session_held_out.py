"""Samples and scores prompts outside training, without disturbing it."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trl_ext.api.episodes import EpisodeStart
from trl_ext.api.types import Group
from trl_ext.backend.records import Backend
from trl_ext.rollouts.services import Services
from trl_ext.training.session import Session
from trl_ext.utils.patching import without_dropout

_FIRST_BATCH = 2**40
"""The sampler's draws are keyed by a batch's number. No training run counts this far."""


def sample_held_out_groups(
    session: Session,
    rows: Sequence[Mapping[str, Any]],
    samples: int,
    temperature: float | None,
    at_once: int,
    key: int = 0,
) -> list[Group]:
    """A scored group for each row, drawn `at_once` completions to a rank. A temperature of 0 is greedy.

    The draws depend on the run's seed and on `key`, so that runs which share a seed meet the same luck.
    """
    services = Services(
        session.backend, session.forward, session.aggregator, at_once
    )  # which leave no trace in the run's
    services.start_batch(_FIRST_BATCH + key)
    # A rollout_func is used whatever it returns.
    services.generator.generates_episodes = any(session.backend.generation.agent)
    with _evaluating(session.backend, key), session.backend.generation.use_temperature(temperature):
        groups = [Group(i, row, ()) for i, row in enumerate(rows)]
        drawn = services.sample(groups, [[EpisodeStart()] * samples] * len(groups))
        return [group.with_rollouts(rollouts) for group, rollouts in zip(groups, drawn, strict=True)]


@contextmanager
def _evaluating(backend: Backend, key: int) -> Iterator[None]:
    """Put the model in evaluation mode and seed torch, and afterwards restore both and every other generator."""
    device, model = backend.device, backend.trainer_info.setup.model
    devices = [] if device.type == "cpu" else [device]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # which a reward function may draw from
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"), without_dropout(model):
        parts = [backend.args.seed % 2**32, key, backend.ranks.index]
        seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
        (torch.get_device_module(device) if devices else torch.default_generator).manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
