"""One trainer's run, outside its steps: what is checked and chosen before it, what is saved, and what is said after.

Samples and scores prompts outside training, without disturbing it.
"""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trl_ext.api.episodes import EpisodeStart
from trl_ext.api.host import PluginSummary
from trl_ext.api.types import Group
from trl_ext.backend.records import Backend
from trl_ext.checkpoint import state
from trl_ext.fast import paths
from trl_ext.models.auxiliary import AuxiliaryModels
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.self_test import validate_fast_paths
from trl_ext.pipeline import health
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.preflight import lengths
from trl_ext.rollouts.scorer import RewardAggregator, describe_correctness
from trl_ext.rollouts.services import Services
from trl_ext.training.interrupts import InterruptHandler
from trl_ext.training.step import StepRunner
from trl_ext.utils.patching import without_dropout


class Session:
    """Without a `pipeline` the trainer's own loop runs. `obstacle` is then what only that loop handles, if anything."""

    def __init__(
        self,
        backend: Backend,
        scorer: RewardAggregator,
        fast: paths.FastSetting,
        pipeline: Pipeline | None,
        obstacle: str | None,
    ) -> None:
        self.backend, self.aggregator, self._fast, self._obstacle = backend, scorer, fast, obstacle
        self.forward = ForwardRunner(backend)
        self.services = Services(backend, self.forward, scorer)
        if pipeline is not None:
            self.services.auxiliary_models = AuxiliaryModels(backend, self.forward, pipeline.models)
        self.step_runner = None if pipeline is None else StepRunner(backend, self.forward, self.services, pipeline)
        self.outcomes: list[PluginSummary] = []
        self.last_checkpoint: Path | None = None
        self._awaits_wrapped_model = False
        self._started = time.perf_counter()

    @property
    def pipeline(self) -> Pipeline | None:
        return None if self.step_runner is None else self.step_runner.pipeline

    def fall_back_to_trl_loop(self, obstacle: str) -> None:
        """Have the trainer's own loop run after all."""
        self.step_runner, self._obstacle = None, obstacle

    @contextmanager
    def training_context(self, resume_from: str | Path | bool | None) -> Iterator[Path | None]:
        """Wraps the trainer's loop, and gives it the checkpoint to resume from."""
        self._follow_train_set()
        self.services.once(lambda: lengths.check_run_lengths(self.backend, self.services.writer, self.pipeline))
        self._awaits_wrapped_model = self.pipeline is not None and self.backend.trainer_info.setup.is_sharded
        if not self._awaits_wrapped_model:
            self.choose_fast_paths()
        self._name_deciding_reward()
        folder = self._choose_checkpoint(resume_from) if resume_from else None
        self._restore(folder)
        self._started = time.perf_counter()
        with (
            InterruptHandler(self.backend).handle_signals(),
            self.backend.loop.call_after_optimizer_step(self._after_optimizer),
        ):
            yield folder
        self._conclude()

    def before_micro_step(self) -> None:
        """FSDP and DeepSpeed wrap the model only once training starts, and it cannot be tried before."""
        if self._awaits_wrapped_model:
            self._awaits_wrapped_model = False
            self.choose_fast_paths()

    def _after_optimizer(self) -> None:
        if self.step_runner is not None:
            self.step_runner.after_optimizer_step()

    def choose_fast_paths(self) -> None:
        if not self._fast:
            return
        if self.pipeline is None:
            chosen = paths.FastPaths(dict.fromkeys(paths.FAST_PATH_NAMES, f"TRL's own loop handles {self._obstacle}"))
        else:
            allowed = paths.choose_fast_paths(self.backend.trainer_info.setup, self.pipeline, self._fast)
            chosen = validate_fast_paths(self.backend, self.forward, allowed)
        self.forward.paths = chosen
        for line in chosen.describe():
            self.backend.log.info(line)

    def outcomes_so_far(self) -> list[PluginSummary]:
        return [] if self.pipeline is None else self.pipeline.summarize(time.perf_counter() - self._started)

    def count_trl_loop_tokens(self, tokens: int) -> None:
        """In the trainer's own loop no service counts what this rank generates."""
        self.services.token_counts.generated += sum(self.backend.ranks.gather([tokens]))

    def save(self, folder: Path) -> None:
        """Write our part of a checkpoint."""
        position = self.backend.loop.trl_loop_state() if self.step_runner is None else self.step_runner.to_state()
        with self.backend.ranks.propagate_errors():
            if self.backend.args.should_save:
                state.save_state(folder, self.pipeline, position)
        self.services.auxiliary_models.copies.save(folder)

    def _follow_train_set(self) -> None:
        """The user may have given the trainer another training set since it was built."""
        pipeline, dataset = self.pipeline, self.backend.trainer_info.train_dataset
        if pipeline is not None and dataset is not pipeline.dataset:
            pipeline = Pipeline(pipeline.registry.plugins, self.backend.args, dataset, agent=pipeline.agent)
            self.step_runner = StepRunner(self.backend, self.forward, self.services, pipeline)

    def _name_deciding_reward(self) -> None:
        scorer = self.aggregator
        if len(scorer.weights) > 1 or not scorer.has_rewards:
            self.backend.log.info(
                describe_correctness(scorer.correctness_reward, scorer.threshold, not scorer.is_user_chosen)
            )

    def _choose_checkpoint(self, wanted: str | Path | bool) -> Path:
        folder, skipped = state.choose_checkpoint(wanted, self.backend.args.output_dir, self.backend.ranks)
        for line in skipped:
            self.backend.log.warn(f"{line} Resuming from {folder.name} instead.")
        return folder

    def _restore(self, folder: Path | None) -> None:
        """Go to a checkpoint, or to the start."""
        log = self.backend.log
        self.last_checkpoint = None if folder is None else folder.resolve()
        self.services.token_counts.pop_counts()
        if folder and self.backend.args.sync_ref_model:
            log.warn("A checkpoint does not hold the reference model, so sync_ref_model starts it afresh.")
        if self.step_runner is not None:
            self.step_runner.restore(folder, state.read_global_step(folder) if folder else 0)
        elif folder and (position := state.load_trl_loop_position(folder, log.warn)):
            self.backend.loop.restore_trl_loop_state(position)

    def _conclude(self) -> None:
        if self.pipeline is None:
            return
        self.pipeline.health.check_finished_run()
        self.outcomes = self.outcomes_so_far()
        if self.outcomes and self.backend.ranks.index == 0:
            health.print_plugin_summary(self.outcomes)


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
