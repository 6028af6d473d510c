"""Everything in a training run that happens outside its steps.

`Session` builds the objects that a run needs. Before training it checks prompt lengths, chooses the fast paths and
restores a checkpoint. During training it saves trl-ext's part of each checkpoint, and afterwards it prints the plugins'
summary. `sample_held_out_groups` generates and scores completions for an evaluation, without disturbing the run.
"""

import copy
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
from trl_ext.backend.facade import Backend
from trl_ext.checkpoint.state import RunState, choose_checkpoint, load_trl_loop_position, read_global_step, save_state
from trl_ext.errors import ServerError
from trl_ext.fast import paths
from trl_ext.models.auxiliary import AuxiliaryModels
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.self_test import validate_compiled_layers, validate_fast_paths
from trl_ext.pipeline.health import print_plugin_summary
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.preflight.lengths import check_run_lengths
from trl_ext.rollouts.scorer import RewardAggregator, describe_correctness
from trl_ext.rollouts.services import Services
from trl_ext.training.interrupts import InterruptHandler
from trl_ext.training.step import StepRunner
from trl_ext.utils.patching import without_dropout

_FIRST_HELD_OUT_BATCH = 2**40
"""The group sampler is seeded by the batch number. Evaluations use numbers that no training run reaches."""


class Session:
    """The state of one trainer's run.

    Args:
        fast: The trainer's `fast` argument, which says which fast paths the user allows.
        pipeline: None if TRL's loop is to run, in place of `StepRunner`.
        fallback_reason: The feature of this run that only TRL's loop supports, if there is one.
    """

    def __init__(
        self,
        backend: Backend,
        aggregator: RewardAggregator,
        fast: paths.FastSetting,
        pipeline: Pipeline | None,
        fallback_reason: str | None,
    ) -> None:
        self.backend, self.aggregator = backend, aggregator
        self.forward = ForwardRunner(backend)
        self.services = Services(backend, self.forward, aggregator)
        if pipeline is not None:
            self.services.auxiliary_models = AuxiliaryModels(backend, self.forward, pipeline.models)
        self.step_runner = None if pipeline is None else StepRunner(backend, self.forward, self.services, pipeline)
        self.outcomes: list[PluginSummary] = []
        """What each plugin did. It is filled in when training ends."""
        self.last_checkpoint: Path | None = None
        """The checkpoint that the run last saved, or resumed from."""
        self._fast, self._fallback_reason = fast, fallback_reason
        self._awaits_wrapped_model = False
        self._state_before_step: RunState | None = None
        """With `generate_ahead`, a copy of the state from before the current optimiser step, while that step lasts."""
        self._start_time = time.perf_counter()

    @property
    def pipeline(self) -> Pipeline | None:
        return None if self.step_runner is None else self.step_runner.pipeline

    def fall_back_to_trl_loop(self, reason: str) -> None:
        """Train with TRL's loop, because of a feature that came to light after the trainer was built."""
        self.step_runner, self._fallback_reason = None, reason

    @contextmanager
    def training_context(self, resume_from: str | Path | bool | None) -> Iterator[Path | None]:
        """Prepare the run, let the trainer's loop run in the block, and then finish. Every rank must call this.

        Args:
            resume_from: The value of `resume_from_checkpoint`.

        Yields:
            The verified checkpoint to resume from, or None for a new run.
        """
        self._rebuild_pipeline_if_dataset_changed()
        self.services.once(lambda: check_run_lengths(self.backend, self.services.writer, self.pipeline))
        self._awaits_wrapped_model = self.pipeline is not None and self.backend.trainer_info.setup.is_sharded
        if not self._awaits_wrapped_model:
            self.choose_fast_paths()
        self._log_correctness_rule()
        folder = self._choose_checkpoint(resume_from) if resume_from else None
        self._restore(folder)
        self._start_time = time.perf_counter()
        with (
            InterruptHandler(self.backend).handle_signals(),
            self.backend.loop.call_after_optimizer_step(self._after_optimizer_step),
            self._save_if_server_fails(),
            self.backend.generation.abandon_calls_afterwards(),
        ):
            yield folder
        self._finish()

    # Before training

    def _rebuild_pipeline_if_dataset_changed(self) -> None:
        """Set the plugins up again if the user has replaced `trainer.train_dataset` since the trainer was built."""
        pipeline, dataset = self.pipeline, self.backend.trainer_info.train_dataset
        if pipeline is not None and dataset is not pipeline.dataset:
            plugins, args = pipeline.registry.plugins, self.backend.args
            pipeline = Pipeline(plugins, args, dataset, pipeline.agent, generate_ahead=pipeline.generate_ahead)
            self.step_runner = StepRunner(self.backend, self.forward, self.services, pipeline)

    def choose_fast_paths(self) -> None:
        """Turn on the fast paths that this run allows and that pass the self-test. Every rank must call this."""
        if self._fast:
            self._choose_and_report_fast_paths()
        if self.pipeline is not None:
            paths.check_required_paths(self.forward.paths, self.pipeline)

    def _choose_and_report_fast_paths(self) -> None:
        if self.pipeline is None:
            reason = f"TRL's own loop handles {self._fallback_reason}"
            chosen = paths.FastPaths(dict.fromkeys(paths.FAST_PATH_NAMES, reason))
        else:
            setup, why_not_gathered = self.backend.trainer_info.setup, self.backend.weights.why_cannot_gather()
            allowed = paths.choose_fast_paths(setup, self.pipeline, self._fast, why_not_gathered)
            chosen = validate_fast_paths(self.backend, self.forward, allowed)
        self.forward.paths = chosen
        if "shared_prompt" in chosen:
            validate_compiled_layers(self.backend, self.forward)
        for line in chosen.describe() + self.forward.compiled_layers.describe(chosen):
            self.backend.log.info(line)
        if "group_sampler" in chosen:
            self.backend.log.info(self.forward.sampler.describe())

    def _log_correctness_rule(self) -> None:
        """Say which reward function decides whether a completion is correct, unless the run has exactly one."""
        aggregator = self.aggregator
        if len(aggregator.weights) > 1 or not aggregator.has_rewards:
            is_default = not aggregator.is_user_chosen
            self.backend.log.info(describe_correctness(aggregator.correctness_reward, aggregator.threshold, is_default))

    def _choose_checkpoint(self, resume_from: str | Path | bool) -> Path:
        folder, problems = choose_checkpoint(resume_from, self.backend.args.output_dir, self.backend.ranks)
        for problem in problems:
            self.backend.log.warn(f"{problem} Resuming from {folder.name} instead.")
        return folder

    def _restore(self, folder: Path | None) -> None:
        """Restore trl-ext's state from a checkpoint. With None, reset it to the start of the run."""
        log = self.backend.log
        self._state_before_step = None
        self.last_checkpoint = None if folder is None else folder.resolve()
        self.services.token_counts.pop_counts()  # discards the counts of an earlier call of `train`
        if folder and self.backend.args.sync_ref_model:
            log.warn("Checkpoints do not include the reference model, so sync_ref_model starts it afresh.")
        if self.step_runner is not None:
            self.step_runner.restore(folder, read_global_step(folder) if folder else 0)
        elif folder and (position := load_trl_loop_position(folder, log.warn)):
            self.backend.loop.restore_trl_loop_state(position)

    # During training

    def ensure_fast_paths_chosen(self) -> None:
        """Choose a sharded model's fast paths at the first micro-step or evaluation. Every rank must call this.

        FSDP and DeepSpeed wrap the model only once training starts, and the self-test needs the wrapped model.
        """
        if self._awaits_wrapped_model:
            self._awaits_wrapped_model = False
            self.choose_fast_paths()

    def begin_micro_step(self) -> None:
        """Do what must precede a micro-step of the pipeline. Every rank must call this."""
        self.ensure_fast_paths_chosen()
        if self.pipeline is not None and self.pipeline.generate_ahead and self._state_before_step is None:
            self._state_before_step = copy.deepcopy(self._read_state())

    @contextmanager
    def _save_if_server_fails(self) -> Iterator[None]:
        """With `generate_ahead`, save a checkpoint of the last finished step if the vLLM server fails in the block."""
        try:
            yield
        except ServerError as error:
            loop = self.backend.loop
            if not (self.pipeline and self.pipeline.generate_ahead and loop.can_save_checkpoint):
                raise
            loop.save_checkpoint()
            raise ServerError(
                f"{error} The run is saved at step {loop.step}: continue it with resume_from_checkpoint."
            ) from error.__cause__

    def _after_optimizer_step(self) -> None:
        self._state_before_step = None
        if self.step_runner is not None:
            self.step_runner.after_optimizer_step()

    def count_trl_loop_tokens(self, tokens: int) -> None:
        """Add the tokens that this rank generated in TRL's loop to the run's total. Every rank must call this."""
        self.services.token_counts.generated += sum(self.backend.ranks.gather([tokens]))

    def save(self, folder: Path) -> None:
        """Write trl-ext's part of the checkpoint `folder`. Every rank must call this."""
        state = self._state_before_step or self._read_state()
        with self.backend.ranks.propagate_errors():
            if self.backend.args.should_save:
                save_state(folder, self.pipeline, state)
        self.services.auxiliary_models.copies.save(folder)

    def _read_state(self) -> RunState:
        """Return the run's state, which is whole only on a rank that saves. Every rank must call this."""
        if self.step_runner is None:
            return RunState(self.backend.loop.trl_loop_state())
        with self.backend.ranks.propagate_errors():
            if not self.backend.args.should_save:
                return RunState({})
            return RunState(self.step_runner.to_state(), *self.step_runner.pipeline.to_state())

    def summarize_plugins(self) -> list[PluginSummary]:
        """Return what each plugin has done so far in this run."""
        return [] if self.pipeline is None else self.pipeline.summarize(time.perf_counter() - self._start_time)

    # After training

    def _finish(self) -> None:
        """Run the last health checks, and print the plugins' summary."""
        if self.pipeline is None:
            return
        self.pipeline.health.check_finished_run()
        self.outcomes = self.summarize_plugins()
        if self.outcomes and self.backend.ranks.index == 0:
            print_plugin_summary(self.outcomes)


def sample_held_out_groups(
    session: Session,
    rows: Sequence[Mapping[str, Any]],
    samples: int,
    temperature: float | None,
    at_once: int,
    key: int = 0,
) -> list[Group]:
    """Generate and score a group for each dataset row, without affecting training. Every rank must call this.

    Args:
        samples: The number of rollouts in each group.
        temperature: 0 is greedy, and None is the run's temperature.
        at_once: The most completions that a rank generates in one call.
        key: Seeds the sampling, together with the run's seed. Runs that share a seed get the same random numbers.
    """
    session.ensure_fast_paths_chosen()
    # Separate services, so that the run's token counts, metrics and cached log-probs stay as they are.
    services = Services(session.backend, session.forward, session.aggregator, at_once)
    services.start_batch(_FIRST_HELD_OUT_BATCH + key)
    # An evaluation always goes through the run's `rollout_func`, even one that returns single-turn completions.
    services.generator.generates_episodes = any(session.backend.generation.agent)
    with _isolate_evaluation(session.backend, key), session.backend.generation.use_temperature(temperature):
        groups = [Group(i, row, ()) for i, row in enumerate(rows)]
        sampled = services.sample(groups, [[EpisodeStart()] * samples] * len(groups))
        return [group.with_rollouts(rollouts) for group, rollouts in zip(groups, sampled, strict=True)]


@contextmanager
def _isolate_evaluation(backend: Backend, key: int) -> Iterator[None]:
    """Put the model in evaluation mode and seed torch. Afterwards restore the mode and the global random generators."""
    device, model = backend.device, backend.trainer_info.setup.model
    devices = [] if device.type == "cpu" else [device]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # a reward function may use either
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"), without_dropout(model):
        seed_parts = [backend.args.seed % 2**32, key, backend.ranks.index]
        seed = int(np.random.SeedSequence(seed_parts).generate_state(1)[0])
        (torch.get_device_module(device) if devices else torch.default_generator).manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
