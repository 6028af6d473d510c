"""The metrics of an update's passes, which stay on the device until the update's last pass has been queued.

Reading a metric during a pass would wait for the forward pass, and leave the device idle while the host starts the
backward pass. Where TRL has a metric of the same name, it has the same meaning.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.utils.distributed import Ranks


class _PassRecord(NamedTuple):
    """Some numbers for each of a pass's rollouts."""

    on_device: Tensor
    """`(B, k)`: sums over the rollout's tokens."""
    on_host: NDArray[np.float64]
    """`(B, m)`: the counts by which those sums are averaged."""


class PassMetrics:
    """Collects the metrics of one pass after another. All ranks must make the same calls."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._policy_records: list[_PassRecord] = []
        self._mean_records: defaultdict[str, list[_PassRecord]] = defaultdict(list)

    def add_policy_sums(self, sums: Tensor, lengths: Sequence[int], by_rollout: bool) -> None:
        """Record the sums that `clipped_policy_loss` returned.

        Args:
            lengths: The number of tokens in each rollout's loss mask.
            by_rollout: Whether the clip ratios are fractions of the rollouts, and not of the tokens.
        """
        counts = [(length, 1 if by_rollout else length) for length in lengths]
        self._policy_records.append(_PassRecord(sums, np.array(counts, np.float64)))

    def add_mean(self, name: str, sums: Tensor, lengths: Sequence[int]) -> None:
        """Record a mean over tokens, from the `(B,)` sums of the rollouts and how many tokens each sum covers."""
        self._mean_records[name].append(_PassRecord(sums[:, None], np.array(lengths, np.float64)[:, None]))

    def pop(self) -> dict[str, list[float]]:
        """Return each metric's value in each pass since the last call, over the rollouts of all ranks."""
        metrics = defaultdict(list)
        for entropy, clipped, high_minus_low, lengths, counts in self._read(self._policy_records):
            metrics["entropy"].append(float(entropy.sum() / max(lengths.sum(), 1)))
            tokens = np.maximum(lengths, 1)
            low, high = (clipped - high_minus_low) / 2 / tokens, (clipped + high_minus_low) / 2 / tokens
            for name, fractions in {"low": low, "high": high, "region": low + high}.items():
                metrics[f"clip_ratio/{name}_mean"].append(float(fractions @ counts / max(counts.sum(), 1)))
            metrics["clip_ratio/low_min"].append(float(min(low[counts > 0], default=math.nan)))
            metrics["clip_ratio/high_max"].append(float(max(high[counts > 0], default=math.nan)))
        for name, records in sorted(self._mean_records.items()):
            for sums, lengths in self._read(records):  # TRL skips a NaN
                metrics[name].append(float(sums.sum() / lengths.sum()) if lengths.any() else math.nan)
        self._policy_records, self._mean_records = [], defaultdict(list)
        return metrics

    def _read(self, records: Sequence[_PassRecord]) -> list[NDArray[np.float64]]:
        """Return a `(k + m, rollouts)` array for each pass, with the rollouts of all ranks."""
        if not records:
            return []
        on_device = torch.cat([record.on_device for record in records]).cpu().double().numpy()
        table = np.hstack([on_device, np.concatenate([record.on_host for record in records])])
        by_pass = np.split(table, np.cumsum([len(record.on_host) for record in records])[:-1])
        return [np.concatenate(by_rank).T for by_rank in zip(*self._ranks.gather([by_pass]), strict=True)]
