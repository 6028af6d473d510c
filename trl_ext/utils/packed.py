"""Compact storage for per-token values, which matters because every rank holds the whole batch.

In a tuple, a float or a token id takes 32 bytes or more. Here, masks and floats are stored as NumPy arrays that are
read back as tuples, and token ids are stored as tuples of interned integers.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LARGEST_VOCABULARY = 2**20
_interned_ids: NDArray[np.object_] = np.empty(0, object)
"""One `int` object for each token id, up to at least the largest id seen so far."""


def as_array(values: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Convert values to an array like `np.asarray`, but several times faster for a list or a tuple.

    The result may be read-only.
    """
    if hasattr(values, "tolist") and not isinstance(values, np.ndarray):  # a tensor, on any device
        values = values.tolist()
    if isinstance(values, list | tuple):
        with suppress(struct.error, OverflowError):
            return np.frombuffer(struct.Struct(f"{len(values)}{np.dtype(dtype).char}").pack(*values), dtype)
    return np.asarray(values, dtype)


def intern_ids(ids: Any) -> tuple[int, ...]:
    """Return the ids as a tuple of `int` objects that all rollouts share, so that a token costs only one pointer."""
    global _interned_ids
    array = as_array(ids, np.int64)
    largest = int(array.max(initial=0))
    if array.min(initial=0) < 0 or largest >= _LARGEST_VOCABULARY:
        return tuple(array.tolist())
    if largest >= len(_interned_ids):
        more = np.arange(len(_interned_ids), 2 ** largest.bit_length()).astype(object)
        _interned_ids = np.concatenate([_interned_ids, more])
    return tuple(_interned_ids[array].tolist())


class PackedValues(Sequence[Any]):
    """An immutable sequence with one flag or float per token. Build it with `pack_flags` or `pack_floats`."""

    __slots__ = ("array",)

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return unpack_values(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(unpack_values(self))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.array, dtype, copy=True) if copy else np.asarray(self.array, dtype)

    def __deepcopy__(self, memo: object) -> "PackedValues":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return pack_flags if self.array.dtype == np.bool_ else PackedValues, (self.array,)


@lru_cache(maxsize=32)  # so that a loop over the tokens of a few rollouts does not unpack a field for every token
def unpack_values(values: PackedValues) -> tuple[Any, ...]:
    """Return the packed values as a tuple of Python booleans or floats."""
    array = values.array
    if array.dtype != np.bool_:
        return tuple(array.astype(np.float64, copy=False).tolist())
    return (True,) * len(array) if array.all() else tuple(array.tolist())


def pack_flags(values: Any) -> PackedValues:
    """Pack booleans in one byte each, or in constant memory if they are all true."""
    array = as_array(values, np.bool_)
    return all_true_flags(len(array)) if array.all() else PackedValues(array.copy())


@lru_cache(maxsize=1024)
def all_true_flags(length: int) -> PackedValues:
    """Return `length` true flags, which take constant memory."""
    return PackedValues(np.broadcast_to(True, length))


def pack_floats(values: Any) -> PackedValues:
    """Pack floats without loss: in float32 if they all fit it exactly, as a model's outputs do, or else in float64."""
    if isinstance(values, np.ndarray) and values.dtype == np.float32:
        return PackedValues(values.copy())
    wide = as_array(values, np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    return PackedValues(narrow if ((narrow == wide) | np.isnan(wide)).all() else wide.copy())


class RaggedIds(NamedTuple):
    """Lists of token ids of any lengths, one after another."""

    ids: NDArray[np.int32]
    counts: NDArray[np.int32]
    """The length of each list."""


class NamedValues(Mapping[str, tuple[float, ...]]):
    """A mapping from names to per-token floats. The floats are stored packed, and are read back as tuples."""

    __slots__ = ("packed",)

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.packed = {name: pack_floats(per_token) for name, per_token in values.items()}

    def __getitem__(self, name: str) -> tuple[float, ...]:
        return unpack_values(self.packed[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.packed)

    def __len__(self) -> int:
        return len(self.packed)

    def __repr__(self) -> str:
        return repr(dict(self))


NO_VALUES = NamedValues({})


class _PackedField:
    """A descriptor that wraps a slot. It packs a sequence that is assigned to it, and returns a tuple when read."""

    def __init__(self, slot: Any, pack: Callable[[Any], PackedValues]) -> None:
        self.slot, self._pack = slot, pack

    def __get__(self, record: object, owner: type | None = None) -> Any:
        if record is None:
            return self
        value = self.slot.__get__(record)
        return unpack_values(value) if type(value) is PackedValues else value

    def __set__(self, record: object, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.ndim == 1:
            value = self._pack(value)
        elif hasattr(value, "tolist"):  # tensors, and NumPy's scalars
            value = value.tolist()
        if type(value) is not PackedValues and isinstance(value, Sequence):
            value = self._pack(value)
        self.slot.__set__(record, value)


def pack_fields(record_class: type, **packers: Callable[[Any], PackedValues]) -> None:
    """Make a dataclass with slots store the named fields packed, each with the given packing function."""
    for name, pack in packers.items():
        setattr(record_class, name, _PackedField(vars(record_class)[name], pack))


def get_packed_field(record: object, name: str) -> Any:
    """Return a field as it is stored, which avoids building a tuple if the field is packed."""
    field = getattr(type(record), name, None)
    return field.slot.__get__(record) if isinstance(field, _PackedField) else getattr(record, name)
