"""TRL's settings, with one rollout a prompt allowed."""

from typing import Any

import trl


class GRPOConfig(trl.GRPOConfig):  # type: ignore[misc]
    """`trl.GRPOConfig`, except that `num_generations` may be 1. For any other number, TRL's own class does as well.

    The trainer then needs a plugin with the [trait](plugins.md#traits) "learns from single rows".
    """

    def __post_init__(self) -> None:
        if self.num_generations != 1:
            super().__post_init__()
            return
        self.num_generations: int = _Enough(1)
        try:
            super().__post_init__()
        finally:
            self.num_generations = 1


def default_config(model: Any) -> Any:
    """The settings of a trainer that was given none, as TRL would make them, but before the weights load."""
    name = model if isinstance(model, str) else model.config.name_or_path
    return trl.GRPOConfig(output_dir=f"{name.rpartition('/')[2]}-GRPO")


class _Enough(int):
    """Passes TRL's test of a minimum, and is its own value in all else that TRL works out and checks."""

    def __lt__(self, other: int) -> bool:
        return False
