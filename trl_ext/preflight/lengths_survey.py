"""Chooses the rows of a dataset that are worth tokenising, so that measuring a million of them stays quick."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_FIRST_ROWS = 1000
"""The most that are read of a dataset whose rows are made on demand."""
_LONGEST_ROWS, _LONGEST_BYTES, _RANDOM_ROWS = 2000, 4_000_000, 500
_TOKENS_PER_MESSAGE = 32
"""More tokens than a chat template puts around one message."""


@dataclass(frozen=True)
class RowSample:
    rows: dict[int, Mapping[str, Any]]
    """By their numbers."""
    weights: dict[int, float]
    """How many rows of the dataset each stands for."""
    total: int
    """The rows that were chosen from."""
    covers_dataset: bool
    """Whether those are all of the dataset, and not only its first."""

    @property
    def is_exact(self) -> bool:
        return all(weight == 1 for weight in self.weights.values())


def row_byte_sizes(dataset: Any, column: str) -> NDArray[np.float64] | None:
    """For each row, its text's bytes and an allowance for each message. None if the rows are made on demand."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return None
    stored = np.concatenate([_cell_bytes(chunk) for chunk in dataset.data.column(column).chunks])
    # Read through its public methods, a shuffled or filtered dataset is gathered a row at a time.
    return stored if dataset._indices is None else stored[dataset._indices.column(0).to_numpy()]


def _cell_bytes(cells: Any) -> NDArray[np.float64]:
    kind = cells.type
    if isinstance(cells, pa.ExtensionArray):
        return _cell_bytes(cells.storage)
    if pa.types.is_struct(kind):
        return sum(map(_cell_bytes, cells.flatten()), np.zeros(len(cells)))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        owners = np.repeat(np.arange(len(cells)), pc.list_value_length(cells).fill_null(0).to_numpy())
        return np.bincount(owners, _cell_bytes(cells.flatten()) + _TOKENS_PER_MESSAGE, len(cells)).astype(np.float64)
    if not pa.types.is_binary(kind):  # as an image in a message is
        cells = cells.cast(pa.large_string())
    return np.asarray(pc.binary_length(cells).fill_null(0), dtype=np.float64)


def sample_first_rows(dataset: Any, most: int | None = None) -> RowSample:
    most = min(most or _FIRST_ROWS, _FIRST_ROWS)
    rows = dict(enumerate(islice(dataset, most)))
    whole = len(rows) == len(dataset) if isinstance(dataset, Sized) else len(rows) < most
    return RowSample(rows, dict.fromkeys(rows, 1.0), len(rows), whole)


def sample_rows_larger_than(dataset: Any, row_sizes: NDArray[np.float64], size: float) -> RowSample:
    """Of the rows above that size: the largest, and a random sample of any that are left."""
    order = np.argsort(-row_sizes, kind="stable")[: np.count_nonzero(row_sizes > size)]
    affordable = int(np.count_nonzero(np.cumsum(row_sizes[order[:_LONGEST_ROWS]]) <= _LONGEST_BYTES))
    largest, rest = np.split(order, [max(affordable, 1)])
    sample = np.random.default_rng(0).permutation(rest)[:_RANDOM_ROWS]
    weights = dict.fromkeys(largest.tolist(), 1.0) | {row: len(rest) / len(sample) for row in sample.tolist()}
    return RowSample({row: dataset[row] for row in sorted(weights)}, weights, len(row_sizes), covers_dataset=True)


def sample_nonempty_rows(dataset: Any, row_sizes: NDArray[np.float64]) -> dict[int, Mapping[str, Any]]:
    """Some of the rows that hold anything, by their numbers, in random order."""
    sample = np.random.default_rng(0).permutation(np.flatnonzero(row_sizes))[:_RANDOM_ROWS]
    return {row: dataset[row] for row in sample.tolist()}
