"""Whether a plugin's options are those that a checkpoint was saved with.

A checkpoint holds each option's `repr`. Two texts may differ and mean the same: a set's order varies between processes,
and a later version of a plugin, or of a model in one of its options, may have gained or lost a field.
Secrets are neither saved nor compared, so a run may resume with another key.

A digest of each column of the training set, by which a resumed run tells that its rows have moved or changed.

It depends on the values and their order alone: not on the process, on how the set was loaded, or on how Arrow lays it
out. Checkpoints hold these digests, so they must stay the same in every release.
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


def serialize_options(plugin: BaseModel) -> dict[str, str]:
    return {option: _text(value) for option, value in redact_secrets(dict(plugin)).items()}


def describe_option_changes(saved: Mapping[str, str], plugin: BaseModel) -> list[str]:
    """A phrase for each option that differs. A new option at its default does not, nor does one that is gone."""
    found = []
    for option, value in redact_secrets(dict(plugin)).items():
        now = f"and resumes with {option}={_text(value)}"
        if option not in saved:
            if not _is_default(plugin, option):
                found.append(f"was saved before it had the option {option}, {now}")
        elif not _means(_parsed(redact_secrets(saved[option])), value):
            # An older checkpoint has its secrets in the clear, and as text, in which not all of them can be found.
            before = f"another {option}" if HIDDEN in now else f"{option}={saved[option]}"
            found.append(f"was saved with {before}, {now}")
    return found


def _text(value: Any) -> str:
    return str(redact_secrets(re.sub(r" at 0x\w+", "", repr(value))))


def _parsed(text: str) -> ast.expr:
    """A `repr` as a tree, which is never run. What is not Python, such as `<function f>`, becomes a string."""
    quoted = _STRING_OR_OBJECT.sub(lambda match: repr(match[0]) if match["object"] else match[0], text)
    try:
        tree = ast.parse(quoted, mode="eval").body
    except (SyntaxError, ValueError):
        return ast.Constant(text)
    for node in reversed(list(ast.walk(tree))):  # the innermost first
        if isinstance(node, ast.Set):
            node.elts.sort(key=ast.dump)
    return tree


def _means(saved: ast.expr, value: Any) -> bool:
    """Whether a saved `repr` stands for this value."""
    now = _parsed(_text(value))
    if value is HIDDEN or ast.dump(saved) == ast.dump(now):
        return True
    if isinstance(saved, ast.Constant) and isinstance(now, ast.Constant):
        return bool(saved.value == now.value)  # 1 and 1.0
    if isinstance(saved, ast.List | ast.Tuple) and isinstance(value, list | tuple):
        return len(saved.elts) == len(value) and all(map(_means, saved.elts, value))
    if isinstance(saved, ast.Dict) and isinstance(value, dict):
        before = {ast.dump(key): item for key, item in zip(saved.keys, saved.values, strict=True) if key}
        after = {ast.dump(_parsed(_text(key))): item for key, item in value.items()}
        return before.keys() == after.keys() and all(_means(before[key], after[key]) for key in after)
    if isinstance(saved, ast.Call) and isinstance(now, ast.Call):
        return _means_record(saved, now, value)
    return False


def _means_record(saved: ast.Call, now: ast.Call, record: Any) -> bool:
    """`_means` for a pydantic model or a dataclass, which is written `Name(field=value, ...)`."""
    if not (isinstance(record, BaseModel) or dataclasses.is_dataclass(record)):
        return False
    if saved.args or now.args or ast.dump(saved.func) != ast.dump(now.func):
        return False
    before = {keyword.arg: keyword.value for keyword in saved.keywords}
    names = [keyword.arg for keyword in now.keywords if keyword.arg]
    if not all(hasattr(record, name) for name in names):  # it has a `repr` of its own
        return False
    return all(
        _means(before[name], getattr(record, name)) if name in before else _is_default(record, name) for name in names
    )


def _is_default(record: Any, name: str) -> bool:
    if isinstance(record, BaseModel):
        if name not in record.model_fields_set:
            return True
        field = type(record).model_fields.get(name)
        default = field.get_default(call_default_factory=True, validated_data=dict(record)) if field else None
    else:
        (declared,) = (field for field in dataclasses.fields(record) if field.name == name)
        default = declared.default_factory() if callable(declared.default_factory) else declared.default
    return _means(_parsed(_text(default)), getattr(record, name))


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
