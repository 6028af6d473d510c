"""What TRL's own loop forgets in a checkpoint: the batch that is still in use, and its sampler's earlier epochs."""

import math
from collections.abc import Callable
from typing import Any

from accelerate.utils import send_to_device

from trl_ext.checkpoint import changes_rows as rows
from trl_ext.utils.distributed import Ranks


def get_trl_loop_state(trainer: Any) -> dict[str, Any]:
    in_use = trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations)
    batches: list[Any] = Ranks(trainer.accelerator).gather(
        [send_to_device(trainer._buffered_inputs, "cpu") if in_use else []]
    )
    digests = rows.compute_column_digests(trainer.train_dataset) if trainer.args.should_save else {}
    return {"step": trainer._step, "shape": _shape(trainer), "batches": batches, "rows": digests}


def set_trl_loop_state(trainer: Any, saved: dict[str, Any], warn: Callable[[str], None]) -> None:
    """Go to a saved position. With other batch sizes or ranks, TRL generates the batch again."""
    if columns := rows.find_changed_columns(saved.get("rows", {}), trainer.train_dataset):
        warn(f"{rows.describe_changed_columns(columns)}, so the run does not go on as it would have.")
    if saved["shape"] != _shape(trainer):
        warn("The batch sizes or the ranks have changed, so a batch that was in use is generated again.")
        return
    trainer._step = saved["step"]
    trainer._buffered_inputs = send_to_device(saved["batches"][trainer.args.process_index], trainer.args.device)


def skip_sampler_epochs(trainer: Any, loader: Any, epochs: int) -> None:
    """TRL's sampler draws each epoch's order from one generator, which a resumed run starts afresh."""
    sampler: Any = getattr(getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler), "sampler", None)
    if type(sampler).__name__ == "RepeatSampler" and not hasattr(sampler, "set_epoch"):
        for _ in range(0 if trainer.args.ignore_data_skip else epochs):
            next(iter(sampler), None)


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
