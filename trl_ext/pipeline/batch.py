"""One batch as it is trained on, and how its rows are cut into passes, on any number of ranks.

The rows are dealt into *updates*, each of which falls within one optimiser step. An update's rows are dealt into
*micro-batches* of at most `per_device_train_batch_size`, which under `bnpo` fix each row's share of the loss. A *pass*
is what one rank really runs at once: a micro-batch, or the update's live rows regrouped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from trl_ext.api.types import Rollout, count_loss_tokens
from trl_ext.utils.packed import get_packed_field

T = TypeVar("T")
PerToken = Sequence[float] | None
Updates = list[list[list[int]]]
"""Row indices, by update and micro-batch."""


@dataclass
class Batch:
    """All the rows of a batch, whichever rank trains on them. Each list but `updates` has one entry for each row."""

    rollouts: list[Rollout]
    groups: list[int]
    """The index of each row's group."""
    updates: Updates
    weights: list[PerToken]
    """The token weights from the plugins in batch scope. None means 1."""
    left_pads: list[int]
    """Padding in front of the prompt, which shifts the positions that the model sees."""
    sampler_logps: list[PerToken] | None
    """What vLLM or a `rollout_func` reported. A row that it did not sample has None."""
    old_logps: list[PerToken]
    ref_logps: list[PerToken]
    sampled_entropy: float | None = None
    """The mean entropy over all that the policy drew, if the sampler recorded it."""

    def select_old_logps(self, rows: Sequence[int], policy_has_moved: bool) -> list[PerToken]:
        """The denominators of these rows' importance ratios. None stands for the current log-probs.

        Until the policy moves, the stored ones differ from those only by rounding, which a sign or a threshold in an
        objective would turn into a gradient. So they are not used until then, and the ratio is exactly 1.
        """
        return [
            self.old_logps[i] if policy_has_moved else get_packed_field(self.rollouts[i], "behaviour_logps")
            for i in rows
        ]

    @property
    def micro_batches(self) -> list[list[int]]:
        return [micro_batch for update in self.updates for micro_batch in update]

    def to_state(self) -> dict[str, Any]:
        """The keys are the stored format's, and must not change when a field is renamed."""
        return {
            "rollouts": self.rollouts,
            "groups": self.groups,
            "segments": self.updates,
            "weights": self.weights,
            "left_pads": self.left_pads,
            "sampler_logps": self.sampler_logps,
            "old_logps": self.old_logps,
            "ref_logps": self.ref_logps,
            "sampled_entropy": self.sampled_entropy,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Batch":
        return cls(
            rollouts=state["rollouts"],
            groups=state["groups"],
            updates=state["segments"],
            weights=state["weights"],
            left_pads=state["left_pads"],
            sampler_logps=state["sampler_logps"],
            old_logps=state["old_logps"],
            ref_logps=state["ref_logps"],
            sampled_entropy=state["sampled_entropy"],
        )


def is_trainable(rollout: Rollout) -> bool:
    """Whether the row can reach the gradient through the policy loss."""
    return count_loss_tokens(rollout) > 0 and rollout.weight > 0 and bool(rollout.has_advantage or rollout.objective)


def split_evenly(items: Sequence[T], parts: int) -> list[list[T]]:
    """Consecutive parts whose sizes differ by one at most. Nothing is lost."""
    if not parts:
        return []
    edges = [math.ceil(len(items) * part / parts) for part in range(parts + 1)]
    return [list(items[start:end]) for start, end in pairwise(edges)]


def partition_batch(units: Sequence[Sequence[int]], lengths: Sequence[int], updates: int, limit: int) -> Updates:
    """Cut shuffled units of rows into updates, and each update into micro-batches of similar lengths.

    A unit is the rows that must share an update: one row, or a whole group. A micro-batch has `limit` rows at most.
    """
    dealt = []
    for update_units in split_evenly(units, updates):
        rows = [row for unit in update_units for row in unit]
        rows.sort(key=lambda row: lengths[row])
        dealt.append(split_evenly(rows, math.ceil(len(rows) / limit)))
    return dealt
