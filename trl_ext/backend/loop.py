"""Keeps TRL's table of completions (`log_completions`) true to the rows that are trained on.

TRL's metrics and its table of completions, and messages to the user.

What TRL's own loop forgets in a checkpoint: the batch that is still in use, and its sampler's earlier epochs.

TRL's and transformers' training loop: its counts, its backward pass, and its checkpoints.
"""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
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
_CLIP_SHARES = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")


class TrlLog:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._warned: set[Hashable] = set()

    @property
    def _metrics(self) -> dict[str, list[float]]:
        metrics: dict[str, list[float]] = self._trainer._metrics["train"]
        return metrics

    def add(self, name: str, value: float) -> None:
        """One more value of a metric. What is logged is the mean of those since the last time."""
        self._metrics[name].append(value)

    def set(self, name: str, value: float) -> None:
        """The only value of a metric."""
        self._metrics[name] = [value]

    @contextmanager
    def merge_pass_metrics(self, shares: Sequence[float], partial: Sequence[str]) -> Iterator[None]:
        """Join what the trainer logs for each of an update's passes within the block. `shares` are `Pass.share`.

        A metric under one of the names in `partial` covers fewer rows than in TRL, and gets the suffix `/trained`.
        """
        logged: defaultdict[str, list[float]] = defaultdict(list)
        with patch_attributes(self._trainer, _metrics={"train": logged}):
            yield
        covered = math.fsum(shares)
        for name, values in logged.items():
            if name in _CLIP_SHARES:  # a dead row is never clipped, so it only joins the denominator
                values = [float(np.dot(values, shares))]
            elif name == "clip_ratio/low_min" and not math.isclose(covered, 1):
                values = [0.0]
            elif not covered:  # with no tokens on any rank, TRL logs an entropy of 0
                continue
            elif name in ("entropy", "kl"):  # the KL of a pass without tokens under the penalty is NaN
                weights = np.where(np.isnan(values), 0, shares)
                values = [float(np.average(np.nan_to_num(values), weights=weights))] if weights.any() else []
            self._metrics[f"{name}/trained" if name.partition("/")[0] in partial else name].extend(values)

    def pending_metrics(self) -> dict[str, float]:
        """What would be logged now."""
        known = {name: [value for value in values if not math.isnan(value)] for name, values in self._metrics.items()}
        return {name: sum(values) / len(values) for name, values in known.items() if values}

    def drop_clip_ratios(self) -> None:
        for name in list(self._metrics):
            if name.startswith(("clip_ratio/", "cispo_")):
                del self._metrics[name]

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

    def warn(self, message: str) -> None:
        """Only the first rank's warning is shown, and so is only its note."""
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
        self._trainer.accelerator.print(sanitise_text(f"trl-ext: {message}"))


def get_trl_loop_state(trainer: Any) -> dict[str, Any]:
    in_use = trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations)
    micro_batches = send_to_device(trainer._buffered_inputs, "cpu") if in_use else []
    batches = Ranks(trainer.accelerator).gather([_convert_images(micro_batches, _encode_image)])
    digests = changes.compute_column_digests(trainer.train_dataset) if trainer.args.should_save else {}
    return {"step": trainer._step, "shape": _shape(trainer), "batches": batches, "rows": digests}


def set_trl_loop_state(trainer: Any, saved: dict[str, Any], warn: Callable[[str], None]) -> None:
    """Go to a saved position. With other batch sizes or ranks, TRL generates the batch again."""
    if columns := changes.find_changed_columns(saved.get("rows", {}), trainer.train_dataset):
        warn(f"{changes.describe_changed_columns(columns)}, so the run does not go on as it would have.")
    if saved["shape"] != _shape(trainer):
        warn("The batch sizes or the ranks have changed, so a batch that was in use is generated again.")
        return
    if any("pixel_values" in micro_batch for of_rank in saved["batches"] for micro_batch in of_rank):
        # TRL would ignore the pixel values, and read the images' tokens as words.
        warn("The batch that was in use holds its images as an older TRL did, so it is generated again.")
        return
    trainer._step = saved["step"]
    micro_batches = send_to_device(saved["batches"][trainer.args.process_index], trainer.args.device)
    trainer._buffered_inputs = _convert_images(micro_batches, _decode_image)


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
    """The whole passes over a stream, and the micro-steps since. transformers would skip all of them in one pass.

    For a stream, `state.epoch` counts the passes, plus the current one's share of all the run's micro-steps.
    """
    passes = math.ceil(state.epoch) - 1
    return passes, round((state.epoch - passes) * state.max_steps * args.gradient_accumulation_steps)


def _shape(trainer: Any) -> tuple[Any, ...]:
    args = trainer.args
    sizes = args.per_device_train_batch_size, args.gradient_accumulation_steps, args.steps_per_generation
    return args.world_size, *sizes, args.num_iterations, bool(args.beta)


class PendingLoss(NamedTuple):
    """Goes through transformers' `training_step` in the place of a batch. The trainer's `compute_loss` calls it."""

    compute: Callable[[Model], Tensor]


class _AfterOptimizer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._action()


class TrlLoop:
    """The training loop. It runs a fixed number of micro-steps for each batch, whatever the batch's size."""

    sorts_by_length = True

    def __init__(self, trainer: Any, ranks: Ranks, log: TrlLog) -> None:
        self._trainer, self._ranks, self._log = trainer, ranks, log
        self._to_save: tuple[Model, Any] | None = None
        self._until_step_ends = ExitStack()

    @property
    def step(self) -> int:
        """The optimiser steps that have been taken."""
        return int(self._trainer.state.global_step)

    @property
    def max_steps(self) -> int:
        return int(self._trainer.state.max_steps)

    @property
    def micro_step(self) -> int:
        """The micro-steps that have been taken."""
        return int(self._trainer._step)

    @property
    def accumulation_steps(self) -> int:
        """The micro-steps of the current optimiser step. An epoch's last may have fewer than the others."""
        return int(self._trainer.current_gradient_accumulation_steps)

    @property
    def ends_optimizer_step(self) -> bool:
        """Whether the optimiser steps after this micro-step."""
        return bool(self._trainer.accelerator.sync_gradients)

    @property
    def step_can_move_weights(self) -> bool:
        """Whether the latest optimiser step had a learning rate above 0, and was not skipped for an overflow."""
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:  # it has moved its schedule on already
            return True
        has_rate = any(group["lr"] != 0 for group in trainer.optimizer.param_groups)
        return has_rate and not trainer.accelerator.optimizer_step_was_skipped

    def allow_step_without_gradients(self) -> None:
        """Prepare this optimiser step for having had no backward pass. It then leaves the weights as they are."""
        if (scaler := self._trainer.accelerator.scaler) is not None:  # fp16's gradient scaler insists on gradients
            self._until_step_ends.enter_context(patch_attributes(scaler, _enabled=False))

    def set_micro_step(self, micro_step: int) -> None:
        self._trainer._step = micro_step

    def split_like_trl(self, rows: list[int], lengths: list[int]) -> list[list[int]]:
        """This rank's rows, with completions of these lengths, as the trainer would shuffle and split them.

        TRL shuffles and splits a batch that holds only the rows' numbers and masks.
        """
        trainer = self._trainer
        mask = torch.arange(max(*lengths, 1)) < torch.tensor(lengths)[:, None]
        batch = {"rows": torch.tensor(rows), "completion_ids": mask, "completion_mask": mask}
        start = trainer._step - trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations)
        with patch_attributes(
            trainer, _generate_and_score_completions=lambda _: batch, _step=start, _buffered_inputs=[]
        ):
            trl.GRPOTrainer._prepare_inputs(trainer, batch)
            return [part["rows"].tolist() for part in trainer._buffered_inputs]

    def backward(self, model: Model, loss_of: Callable[[Model], Tensor], is_last: bool) -> Tensor:
        """One forward and backward pass; returns its loss. Only a micro-step's last may end the optimiser step."""
        with nullcontext() if is_last else self._accumulating(model):
            loss: Tensor = transformers.Trainer.training_step(self._trainer, model, PendingLoss(loss_of))
        return loss

    @contextmanager
    def _accumulating(self, model: Model) -> Iterator[None]:
        """Keep a pass from ending the optimiser step, if the training loop has not already done so."""
        accelerator = self._trainer.accelerator
        state = accelerator.gradient_state
        if not state.sync_gradients:
            yield
            return
        no_sync = nullcontext() if state.plugin_kwargs.get("sync_each_batch") else accelerator.no_sync(model)
        with patch_attributes(state, sync_gradients=False), no_sync:
            yield

    @contextmanager
    def extra_optimizer_step(self, model: Model) -> Iterator[None]:
        """The passes within it make an optimiser step that the schedule, the callbacks and the metrics do not see.

        It may begin in a micro-step that ends a step, before any pass of that step, or from `after_optimizer`.
        """
        trainer = self._trainer
        model.zero_grad()
        # DeepSpeed clips, steps and moves its schedule within the last backward pass.
        still_schedule = patch_attributes(model, lr_scheduler=None) if trainer.is_deepspeed_enabled else nullcontext()
        with patch_attributes(trainer, _metrics={"train": defaultdict(list)}), still_schedule:
            yield
        if trainer.args.max_grad_norm > 0:
            trainer.accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        model.zero_grad()

    @contextmanager
    def call_after_optimizer_step(self, action: Callable[[], None]) -> Iterator[None]:
        """Within it the loop calls `action` after each optimiser step, before it counts, logs or saves the step."""

        def end_step() -> None:
            self._until_step_ends.close()
            action()

        callback = _AfterOptimizer(end_step)
        self._trainer.add_callback(callback)
        try:
            yield
        finally:
            self._until_step_ends.close()
            self._trainer.remove_callback(callback)

    @contextmanager
    def observe_steps(self, callback: Any, after_step: Callable[[], None]) -> Iterator[None]:
        """Within it the loop has this callback, and calls `after_step` once a step is logged, evaluated and saved."""
        trainer, log_save_evaluate = self._trainer, self._trainer._maybe_log_save_evaluate

        def then_tell(loss: Any, norm: Any, model: Model, trial: Any, *args: Any, **kwargs: Any) -> None:
            log_save_evaluate(loss, norm, model, trial, *args, **kwargs)
            self._to_save = model, trial
            after_step()

        trainer.add_callback(callback)
        try:
            with patch_attributes(trainer, _maybe_log_save_evaluate=then_tell):
                yield
        finally:
            trainer.remove_callback(callback)
            self._to_save = None

    def save_checkpoint(self) -> None:
        """Call it from `after_step`."""
        assert self._to_save is not None
        self._trainer._save_checkpoint(*self._to_save)

    def save_complete_checkpoint(self, folder: Path, ours: Callable[[Path], None], theirs: Callable[[], None]) -> None:
        """Older checkpoints are deleted, and this one is uploaded, only once every rank has written its part of it."""
        trainer, uploads = self._trainer, list[str]()
        ours(folder)
        with (
            patch_attributes(transformers.trainer, rotate_checkpoints=lambda **_: None),
            patch_attributes(trainer, _push_from_checkpoint=uploads.append),
        ):
            theirs()  # it has collectives, so an error here just ends the process, and the launcher the others
        self._ranks.sync_errors()
        with self._ranks.propagate_errors():
            if trainer.args.should_save:
                finalize_checkpoint(folder, trainer.args.save_total_limit, trainer.state.best_model_checkpoint)
        for path in uploads:
            trainer._push_from_checkpoint(path)

    def trl_loop_state(self) -> dict[str, Any]:
        """Where the trainer's own loop stands, for a run that does not go through the engine."""
        return get_trl_loop_state(self._trainer)

    def restore_trl_loop_state(self, position: dict[str, Any]) -> None:
        set_trl_loop_state(self._trainer, position, self._log.warn)
