"""What is known of a run when its fast paths are chosen."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FastPathSetup:
    """What the choice of paths rests on, besides the plugins."""

    args: Any
    model: Any
    is_sharded: bool
    """Whether FSDP or DeepSpeed manages the weights."""
    has_aux_loss: bool
    has_custom_forward: bool
    """Whether a subclass of the trainer has changed how log-probs are computed."""
    generation_config: Any
    """What `model.generate` is called with. None if something else generates."""
    temperature: float
    stop_ids: frozenset[int]

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.args.entropy_coef or self.args.use_adaptive_entropy)
