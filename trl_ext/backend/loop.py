"""The training loop of transformers and TRL: its counters, backward passes, checkpoints, metrics and messages.

transformers calls `training_step` once for each micro-step, and steps the optimiser after every
`gradient_accumulation_steps` of them. `TrlLoop` lets the pipeline run any number of backward passes in one micro-step.
"""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
import trl
from accelerate.utils import send_to_device
from torch import Tensor
from transformers.image_utils import is_pil_image
from trl.trainer.utils import redact_secrets

from trl_ext.api.types import Group
from trl_ext.backend.records import Model, decode_png, encode_png
from trl_ext.checkpoint import changes
from trl_ext.checkpoint.state import finalize_checkpoint
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.text import sanitise_text

logger = logging.getLogger("trl_ext")

_CLIP_FRACTIONS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")
_TOKEN_MEANS = ("entropy", "kl", "lag/logp_difference")


class PendingLoss(NamedTuple):
    """Is passed to transformers' `training_step` in place of a batch. Our `compute_loss` then calls `compute`."""

    compute: Callable[[Model], Tensor]


class TrlLoop:
    """Reads and steers the trainer's loop, which gives each batch a fixed number of micro-steps whatever its size."""

    def __init__(self, trainer: Any, ranks: Ranks, log: "TrlLog") -> None:
        self._trainer, self._ranks, self._log = trainer, ranks, log
        self._save_arguments: tuple[Model, Any] | None = None
        """The model and the trial that transformers would pass to `_save_checkpoint`."""
        self._until_step_ends = ExitStack()
        self._loader: Iterator[Any] | None = None
        """The data loader's iterator for the current epoch, if `allow_peeking` has been given it."""

    # Where the loop stands

    @property
    def step(self) -> int:
        """The number of optimiser steps that have been taken."""
        return int(self._trainer.state.global_step)

    @property
    def max_steps(self) -> int:
        return int(self._trainer.state.max_steps)

    @property
    def micro_step(self) -> int:
        """The number of micro-steps that have been taken."""
        return int(self._trainer._step)

    def set_micro_step(self, micro_step: int) -> None:
        self._trainer._step = micro_step

    @property
    def accumulation_steps(self) -> int:
        """The number of micro-steps in the current optimiser step. An epoch's last step may have fewer."""
        return int(self._trainer.current_gradient_accumulation_steps)

    @property
    def micro_batches_per_batch(self) -> int:
        """How many micro-batches TRL expects in a batch, over all ranks. It gives each the same weight in the loss."""
        return int(self._trainer.args.steps_per_generation * self._ranks.count)

    @property
    def ends_optimizer_step(self) -> bool:
        """Whether the optimiser steps after the current micro-step."""
        return bool(self._trainer.accelerator.sync_gradients)

    @property
    def step_can_move_weights(self) -> bool:
        """Whether the latest optimiser step had a learning rate above 0, and was not skipped for an overflow."""
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:  # it has advanced its schedule already, so the step's rate is unknown
            return True
        has_learning_rate = any(group["lr"] != 0 for group in trainer.optimizer.param_groups)
        return has_learning_rate and not trainer.accelerator.optimizer_step_was_skipped

    def allow_peeking(self, loader: Iterator[Any]) -> Iterator[Any]:
        """Return an iterator that an optimiser step reads in place of the epoch's, so that `peek` can look ahead."""
        if loader is not self._loader:
            self._loader, self._position = loader, loader
        self._position, self._step_start = tee(self._position)
        return self._position

    def peek(self, micro_steps: int) -> Any:
        """Return what the loader yields so many micro-steps after the optimiser step's first. None after the epoch."""
        self._step_start, copy = tee(self._step_start)
        return next(islice(copy, micro_steps, None), None)

    # Passes and optimiser steps

    def split_like_trl(self, rows: list[int], lengths: list[int]) -> list[list[int]]:
        """Shuffle this rank's rows and split them into micro-batches, exactly as TRL would.

        TRL's own code does it, on a dummy batch that holds only the rows' indices and their completions' masks.

        Args:
            rows: The indices of the rows.
            lengths: The length of each row's completion. TRL puts similar lengths into one micro-batch.
        """
        trainer = self._trainer
        mask = torch.arange(max(*lengths, 1)) < torch.tensor(lengths)[:, None]
        batch = {"rows": torch.tensor(rows), "completion_ids": mask, "completion_mask": mask}
        batch_start = trainer._step - self._micro_steps_into_batch
        with patch_attributes(
            trainer, _generate_and_score_completions=lambda _: batch, _step=batch_start, _buffered_inputs=[]
        ):
            trl.GRPOTrainer._prepare_inputs(trainer, batch)
            return [micro_batch["rows"].tolist() for micro_batch in trainer._buffered_inputs]

    @property
    def _micro_steps_into_batch(self) -> int:
        trainer = self._trainer
        return int(trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations))

    def backward(self, model: Model, compute_loss: Callable[[Model], Tensor], is_first: bool, is_last: bool) -> Tensor:
        """Run one forward and backward pass through transformers' `training_step`, and return its loss.

        Args:
            compute_loss: Runs the forward pass on the model that it is given.
            is_first: Whether this is the micro-step's first pass. Only that pass needs transformers to put the model
                into training mode, which takes milliseconds with LoRA.
            is_last: Whether this is the micro-step's last pass. Only that pass may sync the gradients.
        """
        until_forward = ExitStack()

        def compute(wrapped: Model) -> Tensor:
            until_forward.close()
            return compute_loss(wrapped)

        with until_forward, nullcontext() if is_last else self._accumulate_only(model):
            if model.training and not is_first:
                until_forward.enter_context(patch_attributes(model, train=lambda: model))
            loss: Tensor = transformers.Trainer.training_step(self._trainer, model, PendingLoss(compute))
        return loss

    @contextmanager
    def _accumulate_only(self, model: Model) -> Iterator[None]:
        """Keep the block's backward pass from syncing gradients, or from making DeepSpeed step its optimiser."""
        accelerator = self._trainer.accelerator
        state = accelerator.gradient_state
        if not state.sync_gradients:  # transformers has seen to it for the whole micro-step
            yield
            return
        no_sync = nullcontext() if state.plugin_kwargs.get("sync_each_batch") else accelerator.no_sync(model)
        with patch_attributes(state, sync_gradients=False), no_sync:
            yield

    def allow_step_without_gradients(self) -> None:
        """Let the coming optimiser step go ahead without any backward pass. It then leaves the weights unchanged."""
        if (scaler := self._trainer.accelerator.scaler) is not None:  # fp16's gradient scaler raises without gradients
            self._until_step_ends.enter_context(patch_attributes(scaler, _enabled=False))

    @contextmanager
    def extra_optimizer_step(self, model: Model) -> Iterator[None]:
        """Step the optimiser on the block's passes, unseen by the learning-rate schedule, callbacks and metrics.

        It clears the gradients. So enter it either in the last micro-step of an optimiser step, before any of that
        step's passes, or from the action of `call_after_optimizer_step`. Every rank must call this.
        """
        trainer = self._trainer
        model.zero_grad()
        # DeepSpeed clips, steps and advances its schedule inside the last backward pass.
        hold_schedule = patch_attributes(model, lr_scheduler=None) if trainer.is_deepspeed_enabled else nullcontext()
        with self._log.capture_metrics(), hold_schedule:
            yield
        if trainer.args.max_grad_norm > 0:
            trainer.accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        model.zero_grad()

    @contextmanager
    def call_after_optimizer_step(self, action: Callable[[], None]) -> Iterator[None]:
        """In the block, call `action` after each optimiser step, before the step is counted, logged or saved."""

        def end_step() -> None:
            self._until_step_ends.close()
            action()

        callback = _OptimizerStepCallback(end_step)
        self._trainer.add_callback(callback)
        try:
            yield
        finally:
            self._until_step_ends.close()
            self._trainer.remove_callback(callback)

    @contextmanager
    def observe_steps(self, callback: Any, after_step: Callable[[], None]) -> Iterator[None]:
        """In the block, add this callback, and call `after_step` once each step is logged, evaluated and saved."""
        trainer, log_save_evaluate = self._trainer, self._trainer._maybe_log_save_evaluate

        def finish_step(loss: Any, grad_norm: Any, model: Model, trial: Any, *args: Any, **kwargs: Any) -> None:
            log_save_evaluate(loss, grad_norm, model, trial, *args, **kwargs)
            self._save_arguments = model, trial
            after_step()

        trainer.add_callback(callback)
        try:
            with patch_attributes(trainer, _maybe_log_save_evaluate=finish_step):
                yield
        finally:
            trainer.remove_callback(callback)
            self._save_arguments = None

    # Checkpoints

    @property
    def can_save_checkpoint(self) -> bool:
        """Whether a step has ended within `observe_steps`."""
        return self._save_arguments is not None

    def save_checkpoint(self) -> None:
        """Save a checkpoint now. Every rank must call this, and only if `can_save_checkpoint`."""
        assert self._save_arguments is not None
        self._trainer._save_checkpoint(*self._save_arguments)

    def save_complete_checkpoint(
        self, folder: Path, save_our_state: Callable[[Path], None], save_trainer_state: Callable[[], None]
    ) -> None:
        """Write both parts of a checkpoint, and then mark it complete. Every rank must call this.

        Older checkpoints are deleted, and this one is uploaded, only after every rank has written its files.
        """
        trainer, uploads = self._trainer, list[str]()
        save_our_state(folder)
        with (
            patch_attributes(transformers.trainer, rotate_checkpoints=lambda **_: None),
            patch_attributes(trainer, _push_from_checkpoint=uploads.append),
        ):
            # This has collectives, so an error cannot be propagated. It ends this rank, and the launcher ends the rest.
            save_trainer_state()
        self._ranks.sync_errors()
        with self._ranks.propagate_errors():
            if trainer.args.should_save:
                finalize_checkpoint(folder, trainer.args.save_total_limit, trainer.state.best_model_checkpoint)
        for path in uploads:
            trainer._push_from_checkpoint(path)

    def trl_loop_state(self) -> dict[str, Any]:
        """Return what TRL's own loop leaves out of a checkpoint: above all, a batch that it has only partly used.

        Every rank must call this.
        """
        trainer = self._trainer
        micro_batches = send_to_device(trainer._buffered_inputs, "cpu") if self._micro_steps_into_batch else []
        batches = self._ranks.gather([_convert_images(micro_batches, _encode_image)])
        digests = changes.compute_column_digests(trainer.train_dataset) if trainer.args.should_save else {}
        return {"step": trainer._step, "shape": self._batch_shape, "batches": batches, "rows": digests}

    def restore_trl_loop_state(self, saved: dict[str, Any]) -> None:
        """Restore the result of `trl_loop_state`. If its batch cannot be used, warn and let TRL generate another."""
        trainer, warn = self._trainer, self._log.warn
        if columns := changes.find_changed_columns(saved.get("rows", {}), trainer.train_dataset):
            warn(f"{changes.describe_changed_columns(columns)}, so the run will differ from an uninterrupted one.")
        if saved["shape"] != self._batch_shape:
            warn("The batch sizes or the number of ranks have changed, so any partly used batch is generated again.")
            return
        if any("pixel_values" in micro_batch for of_rank in saved["batches"] for micro_batch in of_rank):
            # TRL would ignore the pixel values, and read the images' tokens as words.
            warn("The partly used batch holds its images as an older TRL did, so it is generated again.")
            return
        trainer._step = saved["step"]
        micro_batches = send_to_device(saved["batches"][trainer.args.process_index], trainer.args.device)
        trainer._buffered_inputs = _convert_images(micro_batches, _decode_image)

    @property
    def _batch_shape(self) -> tuple[Any, ...]:
        """The settings that a saved batch of TRL's loop depends on."""
        args = self._trainer.args
        sizes = args.per_device_train_batch_size, args.gradient_accumulation_steps, args.steps_per_generation
        return args.world_size, *sizes, args.num_iterations, bool(args.beta)


class _OptimizerStepCallback(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._action()


def _convert_images(micro_batches: list[dict[str, Any]], convert: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """Return TRL's micro-batches with `convert` applied to each of their images."""
    return [
        micro_batch | {"images": [images and list(map(convert, images)) for images in micro_batch["images"]]}
        if "images" in micro_batch
        else micro_batch
        for micro_batch in micro_batches
    ]


def _encode_image(image: Any) -> Any:
    """A checkpoint can hold paths, arrays and bytes, but no Pillow image."""
    return encode_png(image) if is_pil_image(image) else image


def _decode_image(saved: Any) -> Any:
    return decode_png(saved) if isinstance(saved, bytes) else saved


def find_stream_position(state: Any, args: Any) -> tuple[int, int]:
    """Return where a run on a streamed dataset resumes: the finished epochs, and the micro-steps into the next one.

    transformers would try to skip all of the run's micro-steps within a single epoch. For a stream, `state.epoch` is
    the number of finished epochs, plus the current epoch's micro-steps as a fraction of all the run's micro-steps.
    """
    epochs = math.ceil(state.epoch) - 1
    return epochs, round((state.epoch - epochs) * state.max_steps * args.gradient_accumulation_steps)


class TrlLog:
    """Writes to TRL's training metrics and its completions table, and shows messages to the user."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._warned: set[Hashable] = set()

    # Metrics

    @property
    def _metrics(self) -> dict[str, list[float]]:
        metrics: dict[str, list[float]] = self._trainer._metrics["train"]
        return metrics

    def add(self, name: str, value: float) -> None:
        """Add a value to a metric. TRL logs the mean of the values since it last logged."""
        self._metrics[name].append(value)

    def set(self, name: str, value: float) -> None:
        """Replace a metric's values with this one."""
        self._metrics[name] = [value]

    def send_now(self, metrics: Mapping[str, float]) -> None:
        """Give these metrics to the trackers and the other callbacks, at a time when TRL does not log."""
        trainer = self._trainer
        trainer.callback_handler.on_log(trainer.args, trainer.state, trainer.control, dict(metrics))

    @contextmanager
    def capture_metrics(self) -> Iterator[dict[str, list[float]]]:
        """Yield the metrics that are added in the block, and keep them out of the log."""
        captured: defaultdict[str, list[float]] = defaultdict(list)
        with patch_attributes(self._trainer, _metrics={"train": captured}):
            yield captured

    @contextmanager
    def merge_pass_metrics(self, weights: Sequence[float], partial_metrics: Sequence[str]) -> Iterator[None]:
        """Combine the metrics that are logged for each of the block's passes into values for the whole update.

        Args:
            weights: The fraction of the update that each pass holds. They add up to less than 1 if zero-advantage
                rollouts were skipped.
            partial_metrics: Names, or prefixes before a "/", of metrics that then cover fewer rollouts than in TRL.
                These get the suffix `/trained`.
        """
        with self.capture_metrics() as logged:
            yield
        covered = math.fsum(weights)
        for name, values in logged.items():
            if name in _CLIP_FRACTIONS:  # a skipped rollout is never clipped, so it counts only in the denominator
                values = [float(np.dot(values, weights))]
            elif name == "clip_ratio/low_min" and not math.isclose(covered, 1):
                values = [0.0]
            elif not covered:  # with no tokens on any rank, TRL would log an entropy of 0
                continue
            elif name in _TOKEN_MEANS:  # the value is NaN for a pass that has none of the tokens in question
                known_weights = np.where(np.isnan(values), 0, weights)
                has_value = known_weights.any()
                values = [float(np.average(np.nan_to_num(values), weights=known_weights))] if has_value else []
            self._metrics[f"{name}/trained" if name.partition("/")[0] in partial_metrics else name].extend(values)

    def pending_metrics(self) -> dict[str, float]:
        """Return the metrics as TRL would log them now."""
        known = {name: [value for value in values if not math.isnan(value)] for name, values in self._metrics.items()}
        return {name: sum(values) / len(values) for name, values in known.items() if values}

    def drop_clip_ratios(self) -> None:
        """Remove TRL's clipping metrics, which mean nothing when a plugin replaces the whole loss."""
        for name in list(self._metrics):
            if name.startswith(("clip_ratio/", "cispo_")):
                del self._metrics[name]

    # The completions table

    def clear_completions_table(self, capacity: int) -> None:
        """Empty the table that `log_completions` shows, and give it room for this many rows."""
        table = self._trainer._logs
        for key, column in table.items():
            is_nested = isinstance(column, dict)
            table[key] = defaultdict(lambda: deque(maxlen=capacity)) if is_nested else deque(maxlen=capacity)

    def extra_columns(self) -> dict[str, list[Any]]:
        """Return the columns that reward functions passed to `log_extra`, if they have one value for each row."""
        table = self._trainer._logs
        return {name: list(values) for name, values in table["extra"].items() if len(values) == len(table["prompt"])}

    def set_completions_table(self, groups: Sequence[Group], log_columns: Sequence[Mapping[str, Any]]) -> None:
        """Have `log_completions` show these groups. `log_columns` holds each rollout's extra columns."""
        trainer = self._trainer
        rows = [(group, rollout) for group in groups for rollout in group.rollouts]
        self.clear_completions_table(max(len(rows), trainer.args.generation_batch_size))
        table = trainer._logs
        if trainer.log_completions:  # otherwise nothing reads the texts, and searching them for secrets is slow
            prompts = [group.row.get("prompt", group.prompt) for group, _ in rows]  # the row's prompt has no pixels
            completions = [row.text if isinstance(group.prompt, str) else list(row.messages) for group, row in rows]
            table["prompt"].extend(redact_secrets(prompts))
            table["completion"].extend(redact_secrets(completions))
        for _, rollout in rows:
            table["advantages"].append(rollout.mean_advantage)
            for name in trainer.reward_func_names:
                score = rollout.rewards.get(name)
                table["rewards"][name].append(math.nan if score is None else score)
        for name in sorted({name for columns in log_columns for name in columns}):
            table["extra"][name].extend(columns.get(name) for columns in log_columns)

    # Messages

    def warn(self, message: str) -> None:
        """Show a warning, on the first rank only."""
        if self._trainer.accelerator.is_main_process:
            logger.warning(message)

    def warn_once(self, key: Hashable, message: str, *, on_any_rank: bool = False) -> None:
        """Show a warning, unless this trainer has already been given one with the same key.

        Args:
            on_any_rank: Show it on whichever rank calls this, for an event that the first rank may never see.
        """
        if key not in self._warned and (on_any_rank or self._trainer.accelerator.is_main_process):
            logger.warning(message)
        self._warned.add(key)

    def info(self, message: str) -> None:
        """Print a message, on the first rank of each machine."""
        self._trainer.accelerator.print(sanitise_text(f"trl-ext: {message}"))
