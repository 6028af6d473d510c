"""Where a run stands. The pipeline and the driver move it; everything else reads it."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Clock:
    batch: int = 0
    """The number of the current batch, counted from 1. It is 0 before the first."""
    step: int = 0
    """The optimiser steps that had been taken when the current batch was drawn."""
    progress: float = 0.0
    """`step` as a share of the run's steps."""
    update: int = 0
    """The number of the current update on this batch, counted from 1. It is 0 while the batch is built."""
    iteration: int = 0
    """How many times the current update's rows have been trained on before (see `num_iterations`)."""
    current_step: int = 0
    """The optimiser steps that had been taken when the current update began."""
    policy_has_moved: bool = False
    """Whether an optimiser step may have changed the weights since the current batch was drawn."""

    def start_batch(self, step: int, progress: float) -> None:
        self.reset_to(self.batch + 1, step, progress)

    def start_update(self, update: int, iteration: int, step: int) -> None:
        self.update, self.iteration, self.current_step = update, iteration, step

    def reset_to(self, batch: int = 0, step: int = 0, progress: float = 0.0) -> None:
        """Stand at the start of a batch; by default, at that of the run."""
        self.batch, self.step, self.progress = batch, step, progress
        self.start_update(0, 0, step)
        self.policy_has_moved = False

    def to_state(self) -> dict[str, Any]:
        """The update is not saved: the trainer's own count of micro-steps gives it."""
        return {"batches": self.batch, "step": self.step, "progress": self.progress, "moved": self.policy_has_moved}

    def load_state(self, state: dict[str, Any]) -> None:
        self.reset_to(state["batches"], state["step"], state["progress"])
        self.policy_has_moved = state.get("moved", True)
