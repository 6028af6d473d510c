"""The default order of prompts, and the number of steps, batches and epochs that a run's settings imply."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

_SCHEDULERS_WITHOUT_WARM_UP = ("constant", "reduce_lr_on_plateau")
"""The values of `lr_scheduler_type` that ignore `warmup_steps`."""


def prompts_per_batch(args: Any) -> int:
    """Return the number of prompts in one generation batch, over all ranks."""
    return int(args.generation_batch_size // args.num_generations)


class PromptSampler:
    """Yields prompt ids in the same order as TRL's sampler, but any number at a time, and can be checkpointed."""

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self._size, self._shuffle = size, shuffle
        self._generator = torch.Generator().manual_seed(seed)
        self._returned: list[int] = []
        """Ids to yield first. They were in flight when the checkpoint that the run resumed from was saved."""
        self._start_epoch()

    def take(self, count: int, allowed: NDArray[np.bool_] | None = None) -> list[int]:
        """Return the next `count` distinct ids, skipping any whose entry in `allowed` is false.

        At least `count` ids must be allowed, or this never returns.
        """
        taken = dict.fromkeys(i for i in self._returned[:count] if i < self._size and (allowed is None or allowed[i]))
        del self._returned[:count]
        if self._position + count - len(taken) > self._size:  # like TRL, drop an epoch's incomplete last batch
            self._start_epoch()
        while len(taken) < count:
            if self._position == self._size:
                self._start_epoch()
            prompt_id = int(self._order[self._position])
            self._position += 1
            if allowed is None or allowed[prompt_id]:
                taken[prompt_id] = None
        return list(taken)

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's position. The order is not saved, since the generator's state reproduces it."""
        position = {"generator": self._epoch_state, "position": self._position, "returned": list(self._returned)}
        return {"size": self._size, **position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position that `state_dict` returned."""
        self._generator.set_state(state["generator"])
        self._start_epoch()
        self._position, self._returned = min(state["position"], self._size), state.get("returned", [])

    def _start_epoch(self) -> None:
        """Reshuffle the prompts if shuffling is on, and start from the first."""
        self._epoch_state = self._generator.get_state()
        order = torch.randperm(self._size, generator=self._generator) if self._shuffle else torch.arange(self._size)
        self._order = order.numpy()
        self._position = 0


@dataclass(frozen=True)
class Schedule:
    """The length of a run, assuming TRL's order of prompts. Plugins may sample other prompts, and more of them."""

    steps: int
    """The number of optimiser steps."""
    batches: int
    """The number of generation batches."""
    epochs: float | None
    """The number of passes over the training set. None for a streamed dataset, or one smaller than a batch."""
    batch_prompts: int
    """The number of prompts in each batch."""
    dataset_size: int | None
    """The number of prompts in the training set, or None for a streamed dataset."""
    seed: int
    shuffles: bool

    @classmethod
    def from_args(cls, args: Any, dataset_size: int | None) -> "Schedule":
        """Compute the schedule from a `GRPOConfig` and the size of the training set."""
        batch_prompts = prompts_per_batch(args)
        micro_steps_per_batch = args.steps_per_generation * args.num_iterations
        micro_steps_per_step = args.gradient_accumulation_steps
        if dataset_size is None:
            steps, micro_steps = args.max_steps, args.max_steps * micro_steps_per_step
        else:
            micro_steps_per_epoch = dataset_size // batch_prompts * micro_steps_per_batch
            # An epoch's last optimiser step may have fewer micro-steps than the others.
            steps_per_epoch = max(math.ceil(micro_steps_per_epoch / micro_steps_per_step), 1)
            steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
            whole_epochs, remaining_steps = divmod(steps, steps_per_epoch)
            micro_steps = whole_epochs * micro_steps_per_epoch + remaining_steps * micro_steps_per_step
        batches, epochs = math.ceil(micro_steps / micro_steps_per_batch), None
        if dataset_size is not None and dataset_size >= batch_prompts:
            epochs = batches / (dataset_size // batch_prompts) if args.max_steps > 0 else float(args.num_train_epochs)
        return cls(steps, batches, epochs, batch_prompts, dataset_size, args.seed, args.shuffle_dataset)

    @property
    def total_prompts(self) -> int:
        """The number of prompts that the run samples, counting repeats."""
        return self.batches * self.batch_prompts

    def describe_overrun(self, length: int, unit: Literal["steps", "batches"]) -> str | None:
        """Return the start of a warning if `length` is longer than the run, and None otherwise."""
        run_length = self.steps if unit == "steps" else self.batches
        return f"a schedule of {length:,} {unit} outlasts this run of {run_length:,}." if length > run_length else None

    def filter_sampled(self, rows: list[int]) -> list[int]:
        """Return those of the dataset row indices that the run will sample.

        All of them are returned for a streamed dataset, or if the run lasts more than one shuffled epoch.
        """
        if self.dataset_size is None:
            return rows
        prompts_per_epoch = self.dataset_size - self.dataset_size % self.batch_prompts
        if self.shuffles and self.total_prompts > prompts_per_epoch:
            return rows
        sampler = PromptSampler(self.dataset_size, self.seed, self.shuffles)
        sampled = set(sampler.take(min(self.total_prompts, prompts_per_epoch)))
        return [row for row in rows if row in sampled]


def warm_up_steps(args: Any) -> int:
    """Return the number of optimiser steps up to and including the first at the full learning rate.

    It is 0 if there is no warm-up, or if `warmup_steps` is a fraction of the run.
    """
    if args.lr_scheduler_type in _SCHEDULERS_WITHOUT_WARM_UP or args.warmup_steps < 1:
        return 0
    return int(args.warmup_steps) + 1
