"""TRL's order of prompts, as a cursor that can be drawn from at any time, and saved.

How many steps a run will take, and how many prompts it will draw, worked out from its settings.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray


def prompts_per_batch(args: Any) -> int:
    """Return the number of prompts in one generation batch, over all ranks."""
    return int(args.generation_batch_size // args.num_generations)


class PromptSampler:
    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self._size, self._shuffle = size, shuffle
        self._generator = torch.Generator().manual_seed(seed)
        self._start_epoch()

    def take(self, count: int, allowed: NDArray[np.bool_] | None = None) -> list[int]:
        """The next `count` distinct ids that are `allowed`. There must be that many."""
        if self._position + count > self._size:  # TRL, too, drops an epoch's last, partial batch
            self._start_epoch()
        taken: dict[int, None] = {}
        while len(taken) < count:
            if self._position == self._size:
                self._start_epoch()
            prompt_id = int(self._order[self._position])
            self._position += 1
            if allowed is None or allowed[prompt_id]:
                taken[prompt_id] = None
        return list(taken)

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size, "generator": self._epoch_state, "position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.set_state(state["generator"])
        self._start_epoch()
        self._position = min(state["position"], self._size)

    def _start_epoch(self) -> None:
        self._epoch_state = self._generator.get_state()
        order = torch.randperm(self._size, generator=self._generator) if self._shuffle else torch.arange(self._size)
        self._order = order.numpy()
        self._position = 0


_WITHOUT_WARM_UP = ("constant", "reduce_lr_on_plateau")
"""The values of `lr_scheduler_type` that ignore `warmup_steps`."""


@dataclass(frozen=True)
class Schedule:
    """A run's steps and draws under TRL's order of prompts. Plugins may draw others, and more."""

    steps: int
    """Optimiser steps."""
    batches: int
    """Generation batches."""
    epochs: float | None
    batch_prompts: int
    dataset_size: int | None
    """The rows of the training set, or None for a stream."""
    seed: int
    shuffles: bool

    @classmethod
    def from_args(cls, args: Any, size: int | None) -> "Schedule":
        batch_prompts = prompts_per_batch(args)
        per_batch, per_step = args.steps_per_generation * args.num_iterations, args.gradient_accumulation_steps
        if size is None:
            steps, micro_steps = args.max_steps, args.max_steps * per_step
        else:
            per_epoch = size // batch_prompts * per_batch
            epoch_steps = max(math.ceil(per_epoch / per_step), 1)  # an epoch's last step may be short
            steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch_steps)
            whole_epochs, further_steps = divmod(steps, epoch_steps)
            micro_steps = whole_epochs * per_epoch + further_steps * per_step
        batches, epochs = math.ceil(micro_steps / per_batch), None
        if size is not None and size >= batch_prompts:
            epochs = batches / (size // batch_prompts) if args.max_steps > 0 else float(args.num_train_epochs)
        return cls(steps, batches, epochs, batch_prompts, size, args.seed, args.shuffle_dataset)

    @property
    def total_prompts(self) -> int:
        """Prompts drawn, with repeats."""
        return self.batches * self.batch_prompts

    def describe_overrun(self, length: int, unit: Literal["steps", "batches"]) -> str | None:
        """The start of a warning, if a schedule of this length does not end within the run."""
        own = self.steps if unit == "steps" else self.batches
        return f"a schedule of {length:,} {unit} outlasts this run of {own:,}." if length > own else None

    def filter_sampled(self, rows: list[int]) -> list[int]:
        """Those of these rows that the run draws. Of a stream, or over several shuffled epochs, it may draw any."""
        if self.dataset_size is None:
            return rows
        per_epoch = self.dataset_size - self.dataset_size % self.batch_prompts
        if self.shuffles and self.total_prompts > per_epoch:
            return rows
        drawn = set(PromptSampler(self.dataset_size, self.seed, self.shuffles).take(min(self.total_prompts, per_epoch)))
        return [row for row in rows if row in drawn]


def warm_up_steps(args: Any) -> int:
    """The optimiser steps up to the first at the full learning rate. 0 if the warm-up is a share of the run."""
    if args.lr_scheduler_type in _WITHOUT_WARM_UP or args.warmup_steps < 1:
        return 0
    return int(args.warmup_steps) + 1
