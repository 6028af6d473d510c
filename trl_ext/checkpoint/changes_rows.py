"""A digest of each column of the training set, by which a resumed run tells that its rows have moved or changed.

It depends on the values and their order alone: not on the process, on how the set was loaded, or on how Arrow lays it
out. Checkpoints hold these digests, so they must stay the same in every release.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

_ROWS_AT_ONCE = 10_000
_known: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


def compute_column_digests(dataset: Any) -> dict[str, str]:
    """The digest of each column, or none for a stream. A dataset is read only once."""
    if not isinstance(dataset, datasets.Dataset):
        return {}
    if dataset not in _known:
        _known[dataset] = {column: _digest(dataset, column) for column in dataset.column_names}
    return _known[dataset]


def find_changed_columns(saved: Mapping[str, str], dataset: Any) -> list[str]:
    """The columns that differ from the saved digests. One that was added or removed does not count."""
    if not saved:
        return []
    return [column for column, digest in compute_column_digests(dataset).items() if saved.get(column, digest) != digest]


def describe_changed_columns(columns: list[str]) -> str:
    return f"The training set's rows have changed since the checkpoint, or are in another order ({', '.join(columns)})"


def _digest(dataset: Any, column: str) -> str:
    """One column's digest.

    The rows are hashed as they are stored, and then put in order: reading a shuffled set takes many times longer.
    """
    batches = dataset.data.table.select([column]).to_batches(_ROWS_AT_ONCE)
    hashes = np.concatenate([_hashes(batch[0]) for batch in batches])
    if dataset._indices is not None:
        hashes = hashes[dataset._indices.column(0).to_numpy()]
    return xxhash.xxh3_64_hexdigest(hashes.tobytes())


def _hashes(array: Any) -> NDArray[np.uint64]:
    """A number for each value. It is 0 for a missing one, and for what is not compared, such as an image's bytes."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _hashes(array.storage)
    if pa.types.is_dictionary(kind):
        return _hashes(array.dictionary_decode())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _list_hashes(array)
    hashes = np.zeros(len(array), np.uint64)
    if pa.types.is_struct(kind):
        for field, values in zip(kind, array.flatten(), strict=True):
            hashes += _mixed(_hashes(values) * np.uint64(xxhash.xxh3_64_intdigest(field.name.encode()) | 1))
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        hashes += _mixed(array.cast(pa.float64(), safe=False).fill_null(0).to_numpy().view(np.uint64) + np.uint64(1))
    elif kind in (pa.string(), pa.large_string(), pa.string_view()):
        texts = array.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
        hashes += np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)
    hashes[array.is_null().to_numpy(zero_copy_only=False)] = 0
    return hashes


def _list_hashes(array: Any) -> NDArray[np.uint64]:
    """For each list, the sum of its items' hashes, each mixed with its place in the list."""
    lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    ends = lengths.cumsum()
    places = np.arange(1, lengths.sum() + 1) - np.repeat(ends - lengths, lengths)
    items = _mixed(_hashes(array.flatten()) + places.astype(np.uint64))
    totals = np.concatenate([np.zeros(1, np.uint64), items.cumsum()])
    hashes: NDArray[np.uint64] = totals[ends] - totals[ends - lengths]
    return hashes


def _mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's scrambling, so that sums of the results do not cancel. It keeps 0 as 0."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
