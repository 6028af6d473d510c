"""TRL's order of prompts, as a cursor that can be drawn from at any time, and saved."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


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
