"""One generation batch, and how its rows are cut into forward passes and weighted, on any number of ranks.

A *segment* is a run of micro-steps that always share an optimiser step, so rows can move freely within it. Its rows
are dealt into *micro-batches* of at most `per_device_train_batch_size`, which fix each row's share of the loss. A
*pass* is what one rank really runs at once: a micro-batch, or its live rows regrouped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from trl_ext.types import Group, Rollout

T = TypeVar("T")
PerToken = tuple[float, ...] | None


@dataclass
class Block:
    """Each list but `segments` has one entry for each row of the global batch. All can be saved."""

    rollouts: list[Rollout]
    groups: list[int]
    segments: list[list[list[int]]]
    """Row indices, by segment and micro-batch."""
    weights: list[PerToken]
    """From the plugins in batch scope. None means 1."""
    left_pads: list[int]
    """Padding in front of the prompt, which shifts the positions that the model sees."""
    sampler_logps: list[PerToken] | None
    """What vLLM or a `rollout_func` reported. A row that it did not sample has None."""
    old_logps: list[PerToken]
    ref_logps: list[PerToken]
    sampled_entropy: float | None = None
    """The mean over all that the policy drew, if the sampler recorded it."""

    def is_live(self, index: int) -> bool:
        """Whether the row can reach the gradient through the policy loss."""
        rollout = self.rollouts[index]
        return any(rollout.mask) and rollout.weight > 0 and bool(rollout.has_advantage or rollout.objective)


def flattened(groups: Sequence[Group]) -> tuple[list[Rollout], list[int]]:
    """The rows, and the index of each one's group."""
    return [r for group in groups for r in group.rollouts], [i for i, g in enumerate(groups) for _ in g.rollouts]


def split_evenly(items: Sequence[T], parts: int) -> list[list[T]]:
    """Consecutive parts whose sizes differ by one at most. Nothing is lost."""
    edges = [-(-len(items) * part // parts) for part in range(parts + 1)] if parts else []
    return [list(items[start:end]) for start, end in pairwise(edges)]


def deal(units: Sequence[Sequence[int]], lengths: Sequence[int], segments: int, limit: int) -> list[list[list[int]]]:
    """Cut shuffled units of rows into segments, and each segment into micro-batches of similar lengths."""
    shares = [[row for unit in share for row in unit] for share in split_evenly(units, segments)]
    return [split_evenly(sorted(rows, key=lengths.__getitem__), math.ceil(len(rows) / limit)) for rows in shares]


def regroup(rows: Sequence[int], limit: int, ranks: int) -> list[list[int]]:
    """Consecutive rows as the fewest passes that keep every rank equally busy."""
    return [part for part in split_evenly(rows, math.ceil(len(rows) / limit / ranks) * ranks) if part]


def passes_of_rank(passes: Sequence[list[int]], rank: int, ranks: int) -> list[list[int]]:
    """This rank's share. Empty passes even the counts out, and each rank has one at least, for the gradient sync."""
    turns = max(math.ceil(len(passes) / ranks), 1)
    return [passes[i] if i < len(passes) else [] for i in range(rank, turns * ranks, ranks)]


def token_scales(
    loss_type: str, lengths: Sequence[int], micro_batches: Sequence[Sequence[int]], max_length: int | None
) -> list[float]:
    """For each row, the factor on each of its token losses that turns their sum into the loss of the whole batch.

    `lengths` counts the tokens under each row's loss mask.
    """
    rows = len(lengths)
    match loss_type:
        case "grpo" | "sapo":
            return [1 / (rows * max(length, 1)) for length in lengths]
        case "luspo":
            return [1 / rows for _ in lengths]
        case "dr_grpo":
            assert max_length is not None
            return [1 / (rows * max_length) for _ in lengths]
        case "dapo" | "cispo" | "vespo":
            return [1 / max(sum(lengths), 1)] * rows
        case "bnpo":
            scales = [0.0] * rows
            for batch in micro_batches:
                tokens = max(sum(lengths[index] for index in batch), 1)
                for index in batch:
                    scales[index] = 1 / (tokens * len(micro_batches))
            return scales
    raise ValueError(f"Unknown loss type {loss_type!r}")
