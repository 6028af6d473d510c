"""`Batch`, the rollouts of one generation batch as they are trained on, and how they are partitioned.

The rollouts are partitioned into *updates*, each of which falls within one optimiser step. An update is partitioned
into *micro-batches* of at most `per_device_train_batch_size` rollouts. Under `loss_type="bnpo"`, a rollout's
micro-batch determines its normalisation weight. A *pass* is the forward and backward pass that one rank really runs:
either a micro-batch, or the update's trainable rollouts regrouped for speed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from trl_ext.api.types import Rollout, count_loss_tokens
from trl_ext.utils.packed import RaggedIds, get_packed_field

T = TypeVar("T")
PerToken = Sequence[float] | None
"""One rollout's per-token values, or None if it has none."""
Updates = list[list[list[int]]]
"""Rollout indices, nested by update and then by micro-batch."""


class Truncation(NamedTuple):
    """The candidate sets that vLLM sampled a rollout's tokens from, and the log-mass that two models give each set."""

    candidates: RaggedIds | None = None
    old_log_mass: PerToken = None
    ref_log_mass: PerToken = None


@dataclass
class Batch:
    """All the rollouts of a batch, on every rank. Each list except `updates` has one entry per rollout."""

    rollouts: list[Rollout]
    groups: list[int]
    """The index of each rollout's group."""
    updates: Updates
    weights: list[PerToken]
    """The token weights from plugins whose `token_scope` is "batch". None means that all of a rollout's are 1."""
    left_pads: list[int]
    """The number of padding tokens before the prompt. They shift the positions that the model sees."""
    sampler_logps: list[PerToken] | None
    """The log-probs that vLLM or a `rollout_func` reported, with None for a rollout that it did not sample."""
    old_logps: list[PerToken]
    ref_logps: list[PerToken]
    sampled_entropy: float | None = None
    """The mean entropy of all the tokens that the policy sampled, if the sampler recorded it."""
    truncations: list[Truncation] | None = None
    """None unless some rollout has candidate sets."""

    def get_candidates(self, rows: Sequence[int]) -> list[RaggedIds | None]:
        """Return the candidate sets of the rollouts at these indices."""
        return [self.truncations[i].candidates if self.truncations else None for i in rows]

    def select_old_logps(self, rows: Sequence[int], policy_has_moved: bool) -> list[PerToken]:
        """Return the old log-probs of the rollouts at these indices. None means "use the current log-probs".

        Until the policy has been updated, `old_logps` differs from the current log-probs only by rounding, and an
        objective with a sign or a threshold would turn that rounding into a gradient. So until then only a rollout's
        own `behaviour_logps` are returned, and every other rollout's importance ratio is exactly 1.
        """
        return [
            self.old_logps[i] if policy_has_moved else get_packed_field(self.rollouts[i], "behaviour_logps")
            for i in rows
        ]

    @property
    def micro_batches(self) -> list[list[int]]:
        """The micro-batches of all the updates, as one list."""
        return [micro_batch for update in self.updates for micro_batch in update]

    def to_state(self) -> dict[str, Any]:
        """Return the batch for a checkpoint. The keys are a stored format, so keep them if you rename a field."""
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
            "truncations": self.truncations and [(sets and tuple(sets), *rest) for sets, *rest in self.truncations],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Batch":
        """Rebuild a batch from the result of `to_state`."""
        truncations = [Truncation(sets and RaggedIds(*sets), *rest) for sets, *rest in state.get("truncations") or ()]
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
            truncations=truncations or None,
        )


def is_trainable(rollout: Rollout) -> bool:
    """Return whether the rollout can contribute to the gradient of the policy loss."""
    return count_loss_tokens(rollout) > 0 and rollout.weight > 0 and bool(rollout.has_advantage or rollout.objective)


def split_evenly(items: Sequence[T], parts: int) -> list[list[T]]:
    """Split the items into `parts` consecutive lists, whose lengths differ by at most one."""
    if not parts:
        return []
    edges = [math.ceil(len(items) * part / parts) for part in range(parts + 1)]
    return [list(items[start:end]) for start, end in pairwise(edges)]


def partition_batch(units: Sequence[Sequence[int]], lengths: Sequence[int], updates: int, limit: int) -> Updates:
    """Partition rollouts into updates, and each update into micro-batches of similar sequence lengths.

    Args:
        units: Lists of rollout indices, already shuffled. A unit must stay within one update, and is either a single
            rollout or a whole group.
        lengths: The length of each rollout.
        updates: The number of updates.
        limit: The most rollouts in a micro-batch.
    """
    partition = []
    for update_units in split_evenly(units, updates):
        indices = [index for unit in update_units for index in unit]
        indices.sort(key=lambda index: lengths[index])
        partition.append(split_evenly(indices, math.ceil(len(indices) / limit)))
    return partition
