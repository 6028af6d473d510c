"""Detects what has changed between saving a checkpoint and resuming from it: plugins' options, and the training set.

A checkpoint holds the `repr` of each option. Two different texts may mean the same value: the order of a set varies
between processes, and a later version of a plugin, or of a class in one of its options, may have gained or lost a
field. So the texts are parsed and compared as syntax trees. Secrets are neither saved nor compared, so a run may resume
with another API key.

A checkpoint also holds a digest of each column of the training set. The digest depends only on the values and their
order: not on the process, on how the dataset was loaded, or on how Arrow stores it.

Both the options' text and the digests are a stored format, so they must stay the same in every release.
"""

import ast
import dataclasses
import re
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel

from trl_ext.utils.redaction import HIDDEN, redact_secrets

_STRING_OR_OBJECT = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?P<object><(?:[^<>]|<[^<>]*>)*>)""")
"""Matches a string literal, or a `repr` in angle brackets outside any string literal."""
_ROWS_PER_CHUNK = 10_000
_digest_cache: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


# Plugins' options


def serialize_options(plugin: BaseModel) -> dict[str, str]:
    """Return the text of each of the plugin's options, as a checkpoint stores it."""
    return {option: _stable_repr(value) for option, value in redact_secrets(dict(plugin)).items()}


def describe_option_changes(saved: Mapping[str, str], plugin: BaseModel) -> list[str]:
    """Return a phrase for each option that differs from the result of an earlier `serialize_options`.

    An option that the plugin has lost does not count, and nor does a new option that has its default value.
    """
    phrases = []
    for option, value in redact_secrets(dict(plugin)).items():
        current = f"and resumes with {option}={_stable_repr(value)}"
        if option not in saved:
            if not _has_default_value(plugin, option):
                phrases.append(f"was saved before it had the option {option}, {current}")
        elif not _matches_value(_parse_repr(redact_secrets(saved[option])), value):
            # An older checkpoint may hold a secret in its text, where it cannot always be found and redacted.
            previous = f"another {option}" if HIDDEN in current else f"{option}={saved[option]}"
            phrases.append(f"was saved with {previous}, {current}")
    return phrases


def _stable_repr(value: Any) -> str:
    """Return the value's `repr`, without memory addresses or secrets."""
    return str(redact_secrets(re.sub(r" at 0x\w+", "", repr(value))))


def _parse_repr(text: str) -> ast.expr:
    """Parse a `repr` into a syntax tree, with each set sorted. The tree is never executed.

    A part that is not Python, such as `<function f>`, becomes a string.
    """
    source = _STRING_OR_OBJECT.sub(lambda match: repr(match[0]) if match["object"] else match[0], text)
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError):
        return ast.Constant(text)
    for node in reversed(list(ast.walk(tree))):  # inner sets first
        if isinstance(node, ast.Set):
            node.elts.sort(key=ast.dump)
    return tree


def _matches_value(saved: ast.expr, value: Any) -> bool:
    """Return whether a parsed `repr` describes this value."""
    current = _parse_repr(_stable_repr(value))
    if value is HIDDEN or ast.dump(saved) == ast.dump(current):
        return True
    if isinstance(saved, ast.Constant) and isinstance(current, ast.Constant):
        return bool(saved.value == current.value)  # so that 1 matches 1.0
    if isinstance(saved, ast.List | ast.Tuple) and isinstance(value, list | tuple):
        return len(saved.elts) == len(value) and all(map(_matches_value, saved.elts, value))
    if isinstance(saved, ast.Dict) and isinstance(value, dict):
        saved_items = {ast.dump(key): item for key, item in zip(saved.keys, saved.values, strict=True) if key}
        items = {ast.dump(_parse_repr(_stable_repr(key))): item for key, item in value.items()}
        return saved_items.keys() == items.keys() and all(_matches_value(saved_items[key], items[key]) for key in items)
    if isinstance(saved, ast.Call) and isinstance(current, ast.Call):
        return _matches_record(saved, current, value)
    return False


def _matches_record(saved: ast.Call, current: ast.Call, record: Any) -> bool:
    """Like `_matches_value`, for a pydantic model or a dataclass, whose `repr` is `Name(field=value, ...)`."""
    if not (isinstance(record, BaseModel) or dataclasses.is_dataclass(record)):
        return False
    if saved.args or current.args or ast.dump(saved.func) != ast.dump(current.func):
        return False
    saved_fields = {keyword.arg: keyword.value for keyword in saved.keywords}
    names = [keyword.arg for keyword in current.keywords if keyword.arg]
    if not all(hasattr(record, name) for name in names):  # the class has a custom `repr`
        return False
    return all(
        _matches_value(saved_fields[name], getattr(record, name))
        if name in saved_fields
        else _has_default_value(record, name)
        for name in names
    )


def _has_default_value(record: Any, name: str) -> bool:
    """Return whether a field of a pydantic model or a dataclass has its default value."""
    if isinstance(record, BaseModel):
        if name not in record.model_fields_set:
            return True
        field = type(record).model_fields.get(name)
        default = field.get_default(call_default_factory=True, validated_data=dict(record)) if field else None
    else:
        (declared,) = (field for field in dataclasses.fields(record) if field.name == name)
        default = declared.default_factory() if callable(declared.default_factory) else declared.default
    return _matches_value(_parse_repr(_stable_repr(default)), getattr(record, name))


# The training set


def compute_column_digests(dataset: Any) -> dict[str, str]:
    """Return the digest of each column. A streamed dataset has none. The result is cached for each dataset object."""
    if not isinstance(dataset, datasets.Dataset):
        return {}
    if dataset not in _digest_cache:
        _digest_cache[dataset] = {column: _digest_column(dataset, column) for column in dataset.column_names}
    return _digest_cache[dataset]


def find_changed_columns(saved: Mapping[str, str], dataset: Any) -> list[str]:
    """Return the columns whose digests differ from the saved ones. An added or removed column does not count."""
    if not saved:
        return []
    digests = compute_column_digests(dataset)
    return [column for column, digest in digests.items() if saved.get(column, digest) != digest]


def describe_changed_columns(columns: list[str]) -> str:
    """Return the start of a message about the result of `find_changed_columns`."""
    return f"The training set's rows have changed since the checkpoint, or are in another order ({', '.join(columns)})"


def _digest_column(dataset: Any, column: str) -> str:
    """Return the digest of one column.

    The rows are hashed in the order in which Arrow stores them, and the hashes are then put in the dataset's order.
    Reading a shuffled dataset in its own order takes many times longer.
    """
    chunks = dataset.data.table.select([column]).to_batches(_ROWS_PER_CHUNK)
    hashes = np.concatenate([_hash_values(chunk[0]) for chunk in chunks])
    if dataset._indices is not None:
        hashes = hashes[dataset._indices.column(0).to_numpy()]
    return xxhash.xxh3_64_hexdigest(hashes.tobytes())


def _hash_values(array: Any) -> NDArray[np.uint64]:
    """Hash each value of an Arrow array. Nulls get 0, and so do types that are not compared, such as image bytes."""
    arrow_type = array.type
    if isinstance(array, pa.ExtensionArray):
        return _hash_values(array.storage)
    if pa.types.is_dictionary(arrow_type):
        return _hash_values(array.dictionary_decode())
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type):
        return _hash_lists(array)
    hashes = np.zeros(len(array), np.uint64)
    if pa.types.is_struct(arrow_type):
        for field, values in zip(arrow_type, array.flatten(), strict=True):
            hashes += _mix_bits(_hash_values(values) * np.uint64(xxhash.xxh3_64_intdigest(field.name.encode()) | 1))
    elif pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_boolean(arrow_type):
        numbers = array.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
        hashes += _mix_bits(numbers.view(np.uint64) + np.uint64(1))
    elif arrow_type in (pa.string(), pa.large_string(), pa.string_view()):
        texts = array.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
        hashes += np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)
    hashes[array.is_null().to_numpy(zero_copy_only=False)] = 0
    return hashes


def _hash_lists(array: Any) -> NDArray[np.uint64]:
    """Hash each list of an Arrow array, as the sum of its items' hashes, each mixed with its position in the list."""
    lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    ends = lengths.cumsum()
    positions = np.arange(1, lengths.sum() + 1) - np.repeat(ends - lengths, lengths)
    item_hashes = _mix_bits(_hash_values(array.flatten()) + positions.astype(np.uint64))
    running_sums = np.concatenate([np.zeros(1, np.uint64), item_hashes.cumsum()])
    hashes: NDArray[np.uint64] = running_sums[ends] - running_sums[ends - lengths]
    return hashes


def _mix_bits(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's finaliser, so that sums of the results do not cancel. It maps 0 to 0."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
