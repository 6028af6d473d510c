"""Saves nested Python values as JSON and safetensors. There is no pickle, so opening a checkpoint runs no code.

A value that JSON would change or lose is written as `{"<tag>": contents}`. Tensors, arrays and bytes go into the
safetensors file. So do long sequences of ints or of floats, which are joined into one *pool* for each of the two types.

The tags, and the names and fields of the record classes, are a stored format, and must not change.
"""

import json
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from trl_ext.api.episodes import Episode
from trl_ext.api.types import Group, Rollout
from trl_ext.utils.packed import NamedValues, PackedValues, intern_ids

_RECORDS = {"Rollout": Rollout, "Group": Group, "Episode": Episode}
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_DEFAULTDICT_FACTORIES = {
    repr(cls): cls for cls in (None, bool, int, float, str, deque, *_SEQUENCES.values(), *_MAPPINGS.values())
}
_SCALARS: tuple[type, ...] = (bool, int, float, str, type(None))
_PLAIN_TYPES: tuple[type, ...] = (
    *_SCALARS,
    bytes,
    torch.Tensor,
    np.ndarray,
    dict,
    *_RECORDS.values(),
    *_SEQUENCES.values(),
)
_POOL_DTYPES = {"int": np.int64, "float": np.float64}
_MIN_POOLED_LENGTH = 16


class StateEncoder:
    """Encodes values for a checkpoint. Call `encode` on any number of values, and `write` a document of the results."""

    def __init__(self) -> None:
        self.type_changes: set[str] = set()
        """A phrase for each encoded type that will be decoded as a plainer type."""
        self._tensors: dict[str, torch.Tensor] = {}
        self._bytes_keys: dict[bytes, str] = {}
        self._pools: dict[str, list[Any]] = {name: [] for name in _POOL_DTYPES}
        self._pool_sizes = dict.fromkeys(_POOL_DTYPES, 0)

    def encode(self, value: Any) -> Any:
        """Return the value in a form that JSON can hold.

        Raises:
            TypeError: The value, or a value inside it, has a type that cannot be saved.
        """
        cls = type(value)
        if cls in _PLAIN_TYPES:
            return self._encode_as(value, cls)
        if cls is PackedValues:
            return self._encode_as(value, tuple)
        if cls is NamedValues:
            return self._encode_as(value.packed, dict)
        if cls in (Counter, OrderedDict):
            return {cls.__name__: self._encode_items(value)}
        if cls is defaultdict and repr(value.default_factory) in _DEFAULTDICT_FACTORIES:
            return {"defaultdict": [repr(value.default_factory), self._encode_items(value)]}
        if cls is deque:
            return {"deque": [value.maxlen, self.encode(list(value))]}
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return {"numpy": [value.dtype.kind if cls is np.str_ else value.dtype.name, self.encode(value.item())]}
        if _is_enum_or_namedtuple(cls) and _find_loaded_class(cls.__module__, cls.__qualname__) is cls:
            return {"named": [cls.__module__, cls.__qualname__, self.encode(_to_builtin(value))]}
        return self._encode_lossily(value)

    def write(self, document: Any, stem: Path) -> None:
        """Write the document to `stem.json`, and the tensors of all encoded values to `stem.safetensors`."""
        pools = {name: torch.from_numpy(np.concatenate(parts)) for name, parts in self._pools.items() if parts}
        save_file(self._tensors | pools, stem.with_suffix(".safetensors"))
        stem.with_suffix(".json").write_text(json.dumps(document), encoding="utf-8")

    def _encode_as(self, value: Any, cls: type) -> Any:
        """Encode the value as an instance of `cls`, which is one of `_PLAIN_TYPES`."""
        if cls is float and not math.isfinite(value):
            return {"float": repr(float(value))}
        if cls is torch.Tensor:
            return {"tensor": self._add_tensor(value.detach().cpu().contiguous().clone())}
        if cls is np.ndarray:
            return {"array": self._add_tensor(torch.from_numpy(value.copy()))}
        if cls is bytes:
            if value not in self._bytes_keys:  # equal bytes are stored once, since a group's rollouts share images
                self._bytes_keys[value] = self._add_tensor(torch.from_numpy(np.frombuffer(value, np.uint8).copy()))
            return {"bytes": self._bytes_keys[value]}
        if cls is dict:
            return {"dict": self._encode_items(value)}
        if cls in _RECORDS.values():
            # A mask that is true everywhere is the default, so it is left out.
            names = [field.name for field in fields(cls) if not (field.name == "mask" and all(value.mask))]
            return {cls.__name__: {name: self.encode(getattr(value, name)) for name in names}}
        if cls.__name__ in _SEQUENCES:
            return {cls.__name__: self._add_to_pool(list(value)) or [self.encode(item) for item in value]}
        return value

    def _encode_lossily(self, value: Any) -> Any:
        """Encode a value whose own type cannot be restored as the nearest plain type, and note the change."""
        name = "defaultdict with a factory of its own" if type(value) is defaultdict else type(value).__name__
        if isinstance(value, Enum | np.generic | deque):
            value = _to_builtin(value)
            self.type_changes.add(f"the {name} comes back as a plain {type(value).__name__}")
            return self.encode(value)
        base = next((base for base in _PLAIN_TYPES if isinstance(value, base)), None)
        if base is None:
            raise TypeError(f"a {name} cannot be saved; use numbers, strings, lists, tuples, sets, dicts or arrays")
        self.type_changes.add(f"the {name} comes back as a plain {base.__name__}")
        return self._encode_as(value, base)

    def _encode_items(self, mapping: dict[Any, Any]) -> list[list[Any]]:
        """Encode a mapping as a list of pairs, since JSON allows only strings as keys."""
        return [[self.encode(key), self.encode(item)] for key, item in mapping.items()]

    def _add_tensor(self, tensor: torch.Tensor) -> str:
        """Keep a tensor for the safetensors file, and return its key there."""
        key = str(len(self._tensors))
        self._tensors[key] = tensor
        return key

    def _add_to_pool(self, items: list[Any]) -> dict[str, Any] | None:
        """Append a long list of ints, or of floats, to its pool, and return where it is. None for any other list."""
        if len(items) < _MIN_POOLED_LENGTH or set(map(type, items)) not in ({int}, {float}):
            return None
        name = type(items[0]).__name__
        try:
            self._pools[name].append(np.array(items, dtype=_POOL_DTYPES[name]))
        except OverflowError:  # integers beyond 64 bits, which JSON can hold
            return None
        self._pool_sizes[name] += len(items)
        return {"pool": name, "start": self._pool_sizes[name] - len(items), "end": self._pool_sizes[name]}


class StateDecoder:
    """Opens the files that `StateEncoder.write` wrote. Pass the encoded parts of its `document` to `decode`."""

    def __init__(self, stem: Path) -> None:
        self.document = json.loads(stem.with_suffix(".json").read_text(encoding="utf-8"))
        self.type_changes: set[str] = set()
        """A phrase for each enum or named tuple whose class was not found, or did not accept the saved value."""
        self.fallback_module = ""
        """A second module to look for such a class in. A plugin file's module name changes if the file is moved."""
        self._tensors = load_file(stem.with_suffix(".safetensors"))

    def decode(self, value: Any) -> Any:
        """Return the value that `StateEncoder.encode` was given."""
        if not isinstance(value, dict):
            return value
        ((tag, contents),) = value.items()
        if tag == "float":
            return float(contents)
        if tag in ("tensor", "array"):
            tensor = self._tensors[contents].clone()  # it must not depend on the file, which a later save may delete
            return tensor if tag == "tensor" else tensor.numpy()
        if tag == "bytes":
            return self._tensors[contents].numpy().tobytes()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]({self.decode(key): self.decode(item) for key, item in contents})
        if tag == "defaultdict":
            return defaultdict(_DEFAULTDICT_FACTORIES[contents[0]], self.decode({"dict": contents[1]}))
        if tag == "deque":
            return deque(self.decode(contents[1]), maxlen=contents[0])
        if tag == "numpy":
            return np.dtype(contents[0]).type(self.decode(contents[1]))
        if tag == "named":
            return self._restore_enum_or_namedtuple(contents[0], contents[1], self.decode(contents[2]))
        if tag in _RECORDS:
            values = {name: self.decode(item) for name, item in contents.items()}
            interned = {name: intern_ids(values[name]) for name in ("prompt_ids", "completion_ids") if name in values}
            return _RECORDS[tag](**values | interned)
        if isinstance(contents, dict):  # a pooled sequence
            return _SEQUENCES[tag](self._tensors[contents["pool"]][contents["start"] : contents["end"]].tolist())
        return _SEQUENCES[tag](self.decode(item) for item in contents)

    def _restore_enum_or_namedtuple(self, module: str, name: str, plain: Any) -> Any:
        """Convert a plain value back to its class. If that is not possible, note it and return the plain value."""
        cls = _find_loaded_class(module, name) or _find_loaded_class(self.fallback_module, name)
        if _is_enum_or_namedtuple(cls):
            with suppress(TypeError, ValueError):
                return cls(plain) if issubclass(cls, Enum) else cls._make(plain)
        self.type_changes.add(f"the {name} comes back as a plain {type(plain).__name__}")
        return plain


def _is_enum_or_namedtuple(cls: Any) -> bool:
    return isinstance(cls, type) and (issubclass(cls, Enum) or (issubclass(cls, tuple) and hasattr(cls, "_make")))


def _find_loaded_class(module: str, qualified_name: str) -> Any:
    """Look up a dotted name in a module that is already imported, or return None. A checkpoint never imports one."""
    found = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _to_builtin(value: Any) -> Any:
    """Return an enum member's value, a NumPy scalar as a Python one, or a named tuple or a deque as a tuple."""
    if isinstance(value, Enum):
        return value.value
    return value.item() if isinstance(value, np.generic) else tuple(value)
