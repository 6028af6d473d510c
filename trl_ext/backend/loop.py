"""TRL's and transformers' training loop: its counts, its backward pass, and its checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import trl
from torch import Tensor

from trl_ext.backend import loop_own_loop as own_loop
from trl_ext.backend import trl_api as seams
from trl_ext.backend.records import Log, Model
from trl_ext.checkpoint import state_resuming as resuming
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.patching import patch_attributes


class PendingLoss(NamedTuple):
    """Goes through transformers' `training_step` in the place of a batch. The trainer's `compute_loss` calls it."""

    compute: Callable[[Model], Tensor]


class _AfterOptimizer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._action()


class TrlLoop:
    sorts_by_length = seams.SORTS_BY_LENGTH

    def __init__(self, trainer: Any, ranks: Ranks, log: Log) -> None:
        self._trainer, self._ranks, self._log = trainer, ranks, log
        self._to_save: tuple[Model, Any] | None = None
        self._until_step_ends = ExitStack()

    @property
    def step(self) -> int:
        return int(self._trainer.state.global_step)

    @property
    def max_steps(self) -> int:
        return int(self._trainer.state.max_steps)

    @property
    def micro_step(self) -> int:
        return int(self._trainer._step)

    @property
    def accumulation_steps(self) -> int:
        return int(self._trainer.current_gradient_accumulation_steps)

    @property
    def ends_optimizer_step(self) -> bool:
        return bool(self._trainer.accelerator.sync_gradients)

    @property
    def step_can_move_weights(self) -> bool:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:  # it has moved its schedule on already
            return True
        has_rate = any(group["lr"] != 0 for group in trainer.optimizer.param_groups)
        return has_rate and not trainer.accelerator.optimizer_step_was_skipped

    def allow_step_without_gradients(self) -> None:
        if (scaler := self._trainer.accelerator.scaler) is not None:  # fp16's gradient scaler insists on gradients
            self._until_step_ends.enter_context(patch_attributes(scaler, _enabled=False))

    def set_micro_step(self, micro_step: int) -> None:
        self._trainer._step = micro_step

    def split_like_trl(self, rows: list[int], lengths: list[int]) -> list[list[int]]:
        """TRL shuffles and splits a batch that holds only the rows' numbers and masks."""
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
                resuming.finalize_checkpoint(folder, trainer.args.save_total_limit, trainer.state.best_model_checkpoint)
        for path in uploads:
            trainer._push_from_checkpoint(path)

    def trl_loop_state(self) -> dict[str, Any]:
        return own_loop.get_trl_loop_state(self._trainer)

    def restore_trl_loop_state(self, position: dict[str, Any]) -> None:
        own_loop.set_trl_loop_state(self._trainer, position, self._log.warn)
