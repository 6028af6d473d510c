"""Runs the engine inside the trainer's loop: builds a batch when one is due, and trains on its passes."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_ext.api.tensors import build_tokens, pad_with_fallback
from trl_ext.api.types import Group
from trl_ext.backend.records import Backend, Model
from trl_ext.checkpoint.state import load_state
from trl_ext.errors import PluginError
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.forward import ForwardRunner
from trl_ext.pipeline import hook_results
from trl_ext.pipeline.batch import Batch
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.rollouts.services import Services
from trl_ext.training.batching import BatchBuilder, PassPlanner, flatten_micro_batches
from trl_ext.training.loss import PassLoss, PassResult, TrainingPass
from trl_ext.utils.packed import pack_floats


class _Further(NamedTuple):
    plugin: str
    when: str
    batch: Batch


class StepRunner:
    """Holds the current batch, and spends each of the trainer's micro-steps on it."""

    def __init__(self, backend: Backend, forward: ForwardRunner, services: Services, pipeline: Pipeline) -> None:
        self._backend, self._forward, self._services, self.pipeline = backend, forward, services, pipeline
        pipeline.services = services
        services.generator.needs_turns = any(
            "credits turns" in needs.traits for needs in pipeline.registry.needs.values()
        )
        self._layout, self._loss = BatchBuilder(backend, services, pipeline), PassLoss(backend, forward, pipeline)
        self._forget_batch()

    def _forget_batch(self) -> None:
        self.groups: list[Group] = []
        """The current batch's groups, unless the batch came from a checkpoint."""
        self._updating: PassPlanner | None = None
        self._model: Model = None
        """The policy in its wrappers, as the last micro-step had it."""
        self._further: list[_Further] = []
        """The further steps that are still to be taken with this batch."""
        self._first_weights: list[tuple[list[int], Tensor]] = []
        self._hook_error: Exception | None = None
        self._last_step_with_rows = -1
        self._step_began = (-1, 0)
        """The current optimiser step, and the micro-step at which it began."""

    @property
    def _batch(self) -> Batch | None:
        return None if self._updating is None else self._updating.batch

    # One micro-step

    def run_micro_step(self, model: Model, loader_rows: Sequence[Mapping[str, Any]]) -> Tensor:
        """This rank's work for the current micro-step, and its loss. All of an update's falls on its last."""
        self._model, loop = model, self._backend.loop
        if self._step_began[0] != loop.step:
            self._step_began = loop.step, loop.micro_step
        self._services.auxiliary_models.copies.ensure_initialized()
        position = loop.micro_step % self._layout.micro_steps_per_batch
        if position == 0 or self._batch is None:
            with self._backend.generation.keep_vllm_awake():
                self._build_next_batch(loader_rows)
        update, steps_into_update = divmod(position, self._layout.micro_steps_per_update)
        passes = self._start_update(update) if steps_into_update == self._layout.micro_steps_per_update - 1 else []
        self._services.generator.log_generation_metrics()

        partial_metrics = self._partial_metrics()
        with self._backend.log.merge_pass_metrics([work.share for work in passes], partial_metrics):
            loss = self._run_passes(passes)
        if "entropy" in partial_metrics:
            self._log_sampled_entropy()
        if loop.ends_optimizer_step and self.pipeline.plugin_names:
            self._raise_plugin_errors()
        return loss

    def after_optimizer_step(self) -> None:
        """Just after the optimiser has stepped: take further steps, move averages, and log the plugins' metrics."""
        loop = self._backend.loop
        self.pipeline.clock.policy_has_moved |= self._last_step_with_rows == loop.step and loop.step_can_move_weights
        ends_batch = loop.micro_step % self._layout.micro_steps_per_batch < loop.accumulation_steps
        if ends_batch:
            self._take_further_steps("after")
        self._services.auxiliary_models.copies.after_step(ends_batch)
        if self.pipeline.plugin_names:
            self._log_metrics()

    def _build_next_batch(self, loader_rows: Sequence[Mapping[str, Any]]) -> None:
        pipeline, services, loop = self.pipeline, self._services, self._backend.loop
        streamed = None
        if pipeline.dataset_size is None:  # the loader repeats each of a stream's rows once for each completion
            streamed = self._backend.ranks.gather(list(loader_rows))[:: self._backend.args.num_generations]
        self._forward.images.start_batch()
        services.start_batch(pipeline.clock.batch)
        groups = pipeline.next_batch(loop.step, loop.step / max(loop.max_steps, 1), streamed)

        rollouts = [rollout for group in groups for rollout in group.rollouts]
        services.generator.count_injected(rollouts)
        if pipeline.plugin_names:
            self._check_ranks_agree(groups)
            columns = [services.generator.trl_report(rollout).log_columns for rollout in rollouts]
            self._backend.log.set_completions_table(groups, columns)
        skips_dead_rows = "dead_rows" in self._forward.paths
        batch = self._layout.build(groups, skips_dead_rows)
        pipeline.end_step(groups)
        self._further = []
        for step in pipeline.extra_steps:
            with pipeline.metrics.timed(step.plugin):
                self._check_ranks_agree(step.groups)
                rows = self._layout.build(step.groups, skips_dead_rows, is_further_step=True)
                self._further.append(_Further(step.plugin, step.when, rows))
                if step.when == "before":
                    self._layout.add_old_logps(batch, skips_dead_rows)
        self.groups = groups
        self._use(batch)

    def _use(self, batch: Batch) -> None:
        self._updating, self._first_weights = self._updating_on(batch), []

    def _updating_on(self, batch: Batch) -> PassPlanner:
        return PassPlanner(self._backend, self._forward, self._services.auxiliary_models, self.pipeline, batch)

    def _start_update(self, number: int) -> list[TrainingPass]:
        """This rank's passes for the batch's update of this number, counted from 0 over all its iterations."""
        updating, loop = self._updating, self._backend.loop
        assert updating is not None
        iteration, place = divmod(number, self._layout.updates_per_iteration)
        clock = self.pipeline.clock
        is_first_of_step = not clock.update or clock.current_step != loop.step
        clock.start_update(number + 1, iteration, loop.step)
        self._take_further_steps("before")
        micro_batches, passes = updating.batch.updates[place], []
        if is_first_of_step:
            self._prepare_step(updating, self._rows_of_step(updating.batch, number))
        if flatten_micro_batches(micro_batches):
            self._last_step_with_rows = loop.step
        # A step that has had no row needs no backward pass. The optimiser then finds no gradients, and leaves the
        # weights alone. On gradients of 0 its momentum would move them.
        if self._last_step_with_rows == loop.step:
            passes = updating.plan_passes(micro_batches)
        elif loop.ends_optimizer_step:
            loop.allow_step_without_gradients()
        if loop.ends_optimizer_step:  # no pass reads a copy any more, and DeepSpeed will step within the last
            self._services.auxiliary_models.copies.before_step(loop.step + 1)
        return passes

    def _rows_of_step(self, batch: Batch, first_update: int) -> list[int]:
        """The rows that the current optimiser step takes from the batch, from this update on."""
        loop, layout = self._backend.loop, self._layout
        later_micro_steps = loop.accumulation_steps - 1 - (loop.micro_step - self._step_began[1])
        remaining = range(first_update, layout.micro_steps_per_batch // layout.micro_steps_per_update)
        places = {
            number % layout.updates_per_iteration
            for number in remaining[: 1 + later_micro_steps // layout.micro_steps_per_update]
        }
        return flatten_micro_batches([micro_batch for place in places for micro_batch in batch.updates[place]])

    def _take_further_steps(self, when: str) -> None:
        due = [step for step in self._further if step.when == when]
        self._further = [step for step in self._further if step.when != when]
        ledger = self.pipeline.metrics
        for plugin, _, batch in due:
            with ledger.timed(plugin):
                updating, (micro_batches,) = self._updating_on(batch), batch.updates
                self._prepare_step(updating, flatten_micro_batches(micro_batches))
                passes = updating.plan_passes(micro_batches)
                with self._backend.loop.extra_optimizer_step(self._model):
                    # The loss of a batch is scaled for the ordinary number of steps, and this one has a single step.
                    self._run_passes(passes, scale=1 / self._layout.updates_per_iteration)
                    self._raise_plugin_errors()
            self._services.log_probs.clear()
            self.pipeline.clock.policy_has_moved |= self._backend.loop.step_can_move_weights
            ledger.record(plugin, "further_steps", "effect", 1)

    def _prepare_step(self, updating: PassPlanner, rows: list[int]) -> None:
        """Bring these rows' reference log-probs up to date, and show the rows to each plugin's `start_update`."""
        pipeline, log_probs, device = self.pipeline, self._services.log_probs, self._backend.device
        batch = updating.batch
        updating.refresh_ref_logps(rows)
        owners = pipeline.plugins_with("start_update")
        if not owners or not rows:
            return
        with pipeline.metrics.timed(owners[0]):
            if pipeline.clock.policy_has_moved:
                log_probs.clear()
            rollouts = [batch.rollouts[i] for i in rows]
            current = log_probs.compute_policy([RolloutInput.from_rollout(row) for row in rollouts])
            old_logps = batch.select_old_logps(rows, pipeline.clock.policy_has_moved)
            tokens = build_tokens(rollouts, [batch.groups[i] for i in rows], current, old_logps, device)
            tokens = replace(tokens, rows=torch.tensor(rows, device=device))
            if pipeline.uses_reference:
                ref_logps = pad_with_fallback([batch.ref_logps[i] for i in rows], tokens.logps, tokens.mask)
                tokens = replace(tokens, ref_logps=ref_logps)
        for name in owners:
            pipeline.registry.call(name, "start_update", hook_results.ignore_result, tokens=tokens)

    def _run_passes(self, passes: Sequence[TrainingPass], scale: float = 1.0) -> Tensor:
        """Run the passes forward and backward, and return the sum of their losses."""

        def loss_of(work: TrainingPass, model: Model) -> Tensor:
            result = self._loss.compute(model, work)
            self._note(work, result)
            return result.loss * scale

        loss = torch.zeros((), device=self._backend.device)
        for work in passes:
            # Gradient checkpointing runs the layers again in the backward pass.
            with self._forward.attention_context(self._model, self._forward.can_pack(work.inputs)):
                loss += self._backend.loop.backward(self._model, partial(loss_of, work), is_last=work is passes[-1])
        return loss

    def _note(self, work: TrainingPass, result: PassResult) -> None:
        """Keep what a pass gave besides its loss."""
        if result.error is not None and self._backend.ranks.count == 1:
            raise result.error
        self._hook_error = self._hook_error or result.error  # the other ranks are in the middle of a pass
        if result.weights is not None and self.pipeline.clock.iteration == 0 and work.batch is self._batch:
            self._first_weights.append((work.rows, result.weights))

    def _partial_metrics(self) -> list[str]:
        """The trainer's metrics, by the first part of their names, that do not cover all the sampled rows."""
        if "dead_rows" in self._forward.paths:
            return ["entropy", "sampling", "vespo"]
        hooks = ("shape_requests", "edit_groups", "keep_group", "shape_rewards", "shape_advantages")
        return ["entropy"] if any(map(self.pipeline.plugins_with, hooks)) else []

    def _log_sampled_entropy(self) -> None:
        """Where the trainer's `entropy` has had to give up its name, the group sampler's record takes it."""
        assert self._batch is not None
        if self._batch.sampled_entropy is not None:
            self._backend.log.add("entropy", self._batch.sampled_entropy)

    def _raise_plugin_errors(self) -> None:
        """Just before the optimiser steps: raise any plugin's fault, on every rank."""
        ranks = self._backend.ranks
        with ranks.propagate_errors():
            if self._hook_error is not None:
                raise self._hook_error
        if faults := self.pipeline.metrics.pending_errors(ranks.gather):
            raise self.pipeline.registry.plugin_error(*faults[0])

    def _log_metrics(self) -> None:
        log, roster = self._backend.log, self.pipeline.registry
        metrics, _ = self.pipeline.metrics.flush(self._backend.ranks.gather)
        for name, value in metrics.items():
            log.add(name, value)
        if roster.whole_loss_plugins:  # TRL's surrogate reached no row, and a 0 would read as "never clipped"
            log.drop_clip_ratios()

    def _check_ranks_agree(self, groups: Sequence[Group]) -> None:
        ranks = self._backend.ranks
        if ranks.count == 1:
            return
        rows = [
            (group.prompt_id, hash(r.prompt_ids + r.completion_ids), hash(r.mask), hash(r.advantage), r.objective)
            for group in groups
            for r in group.rollouts
        ]
        if len(set(ranks.gather([zlib.crc32(repr(rows).encode())]))) > 1:
            raise PluginError(
                f"At step {self.pipeline.clock.step} the ranks built different batches. "
                f"One of {list(self.pipeline.plugin_names)} depends on its process: "
                "it must take randomness from run.rng, and call the outside through run.once."
            )

    # What the run folder shows of a batch

    @property
    def has_trained_on_all_rollouts(self) -> bool:
        """Whether every row of the batch has had its first pass."""
        position = self._backend.loop.micro_step % self._layout.micro_steps_per_batch
        return position == 0 or position >= self._backend.args.steps_per_generation

    def gather_token_weights(self) -> list[Sequence[float] | None]:
        """Each row's token weights in its first pass, on any rank. None for a row that had no pass."""
        assert self._batch is not None
        rollouts, own = self._batch.rollouts, []
        for rows, weights in self._first_weights:
            for i, padded in zip(rows, weights.cpu().numpy(), strict=True):
                own.append((i, pack_floats(padded[: len(rollouts[i].completion_ids)])))
        seen = dict(self._backend.ranks.gather(own))
        return [seen.get(i) for i in range(len(rollouts))]

    # Saving and resuming

    def to_state(self) -> dict[str, Any]:
        """Where training stands, with the batch if later steps use it again. Any number of ranks can resume from it.

        The keys are those of the stored format: "segments" counts the run's updates, and "block" is the batch.
        """
        micro_step, batch = self._backend.loop.micro_step, None
        if self._batch is not None and micro_step % self._layout.micro_steps_per_batch:
            batch = self._batch.to_state()
        return {
            "segments": micro_step // self._layout.micro_steps_per_update,
            "shape": self._shape(),
            "block": batch,
            "further": [(plugin, when, rows.to_state()) for plugin, when, rows in self._further],
            "episodes": self._services.generator.generates_episodes,
        }

    def restore(self, folder: Path | None, step: int) -> None:
        """Go to a checkpoint of that optimiser step, or to the start."""
        pipeline, loop = self.pipeline, self._backend.loop
        pipeline.reset()
        self._forget_batch()
        self._services.auxiliary_models.copies.restore(folder)
        state = load_state(folder, pipeline) if folder else None
        if state is not None and state.get("episodes") is not None:
            self._services.generator.generates_episodes = state["episodes"]
        if state is not None and state["shape"] == self._shape():
            loop.set_micro_step(
                state["segments"] * self._layout.micro_steps_per_update
            )  # an epoch's last step may have been short
            if state["block"] is not None:
                self._use(Batch.from_state(state["block"]))
                for plugin, when, rows in state.get("further", ()):
                    self._further.append(_Further(plugin, when, Batch.from_state(rows)))
            return
        loop.set_micro_step(step * self._backend.args.gradient_accumulation_steps)
        if folder and state is None:
            self._catch_up(folder)

    def _catch_up(self, folder: Path) -> None:
        """The trainer's own loop saved this checkpoint, so skip the prompts that it has used."""
        pipeline = self.pipeline
        if pipeline.plugin_names:
            pipeline.warn(f"{folder} holds no state of plugins, so they start afresh.")
        pipeline.clock.reset_to(batch=self._backend.loop.micro_step // self._layout.micro_steps_per_batch)
        if pipeline.dataset_size:
            for _ in range(pipeline.clock.batch):
                pipeline.prompt_sampler.take(pipeline.batch_prompts)

    def _shape(self) -> tuple[int, int, bool]:
        """What must be unchanged for a saved batch to be used again."""
        return self._layout.updates_per_iteration, self._backend.args.num_iterations, self.pipeline.uses_reference
