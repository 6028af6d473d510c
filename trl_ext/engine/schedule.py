"""How many steps a run will take, and how many prompts it will draw, worked out from its settings."""

import math
from dataclasses import dataclass
from typing import Any

from trl_ext.engine.prompts import Cursor


@dataclass(frozen=True)
class Schedule:
    """A run's steps and draws under TRL's order of prompts. Plugins may draw others, and more."""

    steps: int
    """Optimiser steps."""
    batches: int
    """Generation batches."""
    batch_prompts: int
    size: int | None
    """The rows of the training set, or None for a stream."""
    seed: int
    shuffles: bool

    @classmethod
    def of(cls, args: Any, size: int | None) -> "Schedule":
        batch_prompts = args.generation_batch_size // args.num_generations
        per_batch, per_step = args.steps_per_generation * args.num_iterations, args.gradient_accumulation_steps
        if size is None:
            steps, micro_steps = args.max_steps, args.max_steps * per_step
        else:
            per_epoch = size // batch_prompts * per_batch
            epoch_steps = max(math.ceil(per_epoch / per_step), 1)  # an epoch's last step may be short
            steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch_steps)
            epochs, further_steps = divmod(steps, epoch_steps)
            micro_steps = epochs * per_epoch + further_steps * per_step
        return cls(steps, math.ceil(micro_steps / per_batch), batch_prompts, size, args.seed, args.shuffle_dataset)

    @property
    def draws(self) -> int:
        """Prompts drawn, with repeats."""
        return self.batches * self.batch_prompts

    def drawn_among(self, rows: list[int]) -> list[int]:
        """Those of these rows that the run draws. Of a stream, or over several shuffled epochs, it may draw any."""
        if self.size is None:
            return rows
        per_epoch = self.size - self.size % self.batch_prompts
        if self.shuffles and self.draws > per_epoch:
            return rows
        drawn = set(Cursor(self.size, self.seed, self.shuffles).take(min(self.draws, per_epoch)))
        return [row for row in rows if row in drawn]
