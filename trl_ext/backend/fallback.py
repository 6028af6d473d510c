"""Keeps what a subclass of the trainer changes in TRL's methods from being ignored."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import trl

from trl_ext.errors import UsageError
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.patching import patch_attributes

SAMPLER_METHOD, GENERATION_METHOD = "_get_train_sampler", "_generate_and_score_completions"
FORWARD_METHOD = "_get_per_token_logps_and_entropies"
_BYPASSED = (
    SAMPLER_METHOD,
    "get_train_dataloader",
    GENERATION_METHOD,
    "_prepare_inputs",
    FORWARD_METHOD,
    "_compute_loss",
    "compute_loss",
)
"""The methods whose work the core does itself, in whole or in part."""


def find_overridden_methods(trainer: Any, ours: type) -> list[str]:
    """Those of the methods that the trainer, or any class of it other than `ours` and TRL's, defines."""
    strangers = [kind for kind in type(trainer).__mro__ if kind is not ours and kind not in trl.GRPOTrainer.__mro__]
    return [name for name in _BYPASSED if any(name in vars(owner) for owner in (trainer, *strangers))]


def find_unsupported_override(trainer: Any, ours: type) -> str | None:
    """An override that the core can neither follow nor check."""
    if SAMPLER_METHOD in find_overridden_methods(trainer, ours):
        return f"a subclass's own {SAMPLER_METHOD}"
    if getattr(super(ours, trainer), GENERATION_METHOD).__func__ is not getattr(trl.GRPOTrainer, GENERATION_METHOD):
        return f"a base class's own {GENERATION_METHOD}"
    return None


@contextmanager
def refusing_changes(trainer: Any, ranks: Ranks) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a check for the batch that is made within the block: that no subclass has changed TRL's."""
    if GENERATION_METHOD not in trainer._overridden:
        yield lambda _: None
        return
    as_made: list[dict[str, torch.Tensor]] = []

    def remember(batch: Mapping[str, Any]) -> Mapping[str, Any]:
        as_made.append({key: value.clone() for key, value in batch.items() if isinstance(value, torch.Tensor)})
        return batch

    def check(batch: Mapping[str, Any]) -> None:
        with ranks.propagate_errors():
            _refuse_changes(as_made[-1] if as_made else None, batch)

    with patch_attributes(trainer, _hand_to_subclass=remember):
        yield check


def _refuse_changes(before: Mapping[str, torch.Tensor] | None, after: Mapping[str, Any]) -> None:
    """The core builds its batch from the rollouts and their rewards, so a change to TRL's would be lost."""
    if before is None:
        change = "does not call the inherited one"
    else:
        changed = [key for key, value in before.items() if not _same(value, after.get(key))]
        if not changed:
            return
        change = f"changes {changed[0]!r}"
    raise UsageError(
        f"A subclass's {GENERATION_METHOD} {change}, which plugins would ignore: they work from the rollouts and their "
        "rewards. Make that change in a plugin (docs/porting.md), or remove the plugins."
    )


def _same(before: torch.Tensor, after: object) -> bool:
    if not isinstance(after, torch.Tensor) or after.shape != before.shape:
        return False
    after = after.to(before.device)
    return bool(((after == before) | (after.isnan() & before.isnan())).all())
