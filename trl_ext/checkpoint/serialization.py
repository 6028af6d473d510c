"""Nested Python values as JSON and safetensors, never pickle, so that opening a checkpoint runs no code.

Whatever JSON would change or lose becomes `{"<type>": contents}`. Long runs of numbers go into two shared arrays.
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
_FACTORIES = {  # of a defaultdict
    repr(kind): kind for kind in (None, bool, int, float, str, deque, *_SEQUENCES.values(), *_MAPPINGS.values())
}
_SCALARS: tuple[type, ...] = (bool, int, float, str, type(None))
_PLAIN: tuple[type, ...] = (*_SCALARS, bytes, torch.Tensor, np.ndarray, dict, *_RECORDS.values(), *_SEQUENCES.values())
_POOLS = {"int": np.int64, "float": np.float64}
_SHORTEST_POOLED = 16


class StateEncoder:
    """`encode` any number of values, then `write` a document made of the results."""

    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._bytes: dict[bytes, str] = {}
        self._pools: dict[str, list[Any]] = {name: [] for name in _POOLS}
        self._pooled = dict.fromkeys(_POOLS, 0)
        self.type_changes: set[str] = set()
        """A phrase for each type that will come back as a plainer one."""

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return self._plain(value, kind)
        if kind is PackedValues:
            return self._plain(value, tuple)
        if kind is NamedValues:
            return self._plain(value.packed, dict)
        if kind in (Counter, OrderedDict):
            return {kind.__name__: self._pairs(value)}
        if kind is defaultdict and repr(value.default_factory) in _FACTORIES:
            return {"defaultdict": [repr(value.default_factory), self._pairs(value)]}
        if kind is deque:
            return {"deque": [value.maxlen, self.encode(list(value))]}
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return {"numpy": [value.dtype.kind if kind is np.str_ else value.dtype.name, self.encode(value.item())]}
        if _is_named(kind) and _find(kind.__module__, kind.__qualname__) is kind:
            return {"named": [kind.__module__, kind.__qualname__, self.encode(_simpler(value))]}
        return self._simplify(value)

    def _simplify(self, value: Any) -> Any:
        """Save a value as the plain type that it is a kind of."""
        name = "defaultdict with a factory of its own" if type(value) is defaultdict else type(value).__name__
        if isinstance(value, Enum | np.generic | deque):
            value = _simpler(value)
            self.type_changes.add(f"the {name} comes back as a plain {type(value).__name__}")
            return self.encode(value)
        base = next((base for base in _PLAIN if isinstance(value, base)), None)
        if base is None:
            raise TypeError(f"a {name} cannot be saved; use numbers, strings, lists, tuples, sets, dicts or arrays")
        self.type_changes.add(f"the {name} comes back as a plain {base.__name__}")
        return self._plain(value, base)

    def _plain(self, value: Any, kind: type) -> Any:
        if kind is float and not math.isfinite(value):
            return {"float": repr(float(value))}
        if kind is torch.Tensor:
            return {"tensor": self._keep(value.detach().cpu().contiguous().clone())}
        if kind is np.ndarray:
            return {"array": self._keep(torch.from_numpy(value.copy()))}
        if kind is bytes:
            if value not in self._bytes:  # the rows of a group share their images
                self._bytes[value] = self._keep(torch.from_numpy(np.frombuffer(value, np.uint8).copy()))
            return {"bytes": self._bytes[value]}
        if kind is dict:
            return {"dict": self._pairs(value)}
        if kind in _RECORDS.values():
            names = [f.name for f in fields(kind) if not (f.name == "mask" and all(value.mask))]
            return {kind.__name__: {name: self.encode(getattr(value, name)) for name in names}}
        if kind.__name__ in _SEQUENCES:
            return {kind.__name__: self._pool(list(value)) or [self.encode(item) for item in value]}
        return value

    def _pairs(self, mapping: dict[Any, Any]) -> list[list[Any]]:
        return [[self.encode(key), self.encode(item)] for key, item in mapping.items()]

    def write(self, document: Any, stem: Path) -> None:
        pools = {name: torch.from_numpy(np.concatenate(parts)) for name, parts in self._pools.items() if parts}
        save_file(self._tensors | pools, stem.with_suffix(".safetensors"))
        stem.with_suffix(".json").write_text(json.dumps(document), encoding="utf-8")

    def _keep(self, tensor: torch.Tensor) -> str:
        key = str(len(self._tensors))
        self._tensors[key] = tensor
        return key

    def _pool(self, items: list[Any]) -> dict[str, Any] | None:
        if len(items) < _SHORTEST_POOLED or set(map(type, items)) not in ({int}, {float}):
            return None
        name = type(items[0]).__name__
        try:
            self._pools[name].append(np.array(items, dtype=_POOLS[name]))
        except OverflowError:  # integers beyond 64 bits, which JSON can hold
            return None
        self._pooled[name] += len(items)
        return {"pool": name, "start": self._pooled[name] - len(items), "end": self._pooled[name]}


class StateDecoder:
    """Reads `document`, whose encoded parts go through `decode`."""

    def __init__(self, stem: Path) -> None:
        self.document = json.loads(stem.with_suffix(".json").read_text(encoding="utf-8"))
        self._tensors = load_file(stem.with_suffix(".safetensors"))
        self.type_changes: set[str] = set()
        """A phrase for each enum or named tuple whose class is gone, or no longer takes the saved value."""
        self.fallback_module = ""
        """A second module to look for such a class in. That of a plugin's file changes its name if the file moves."""

    def decode(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, contents),) = value.items()
        if kind == "float":
            return float(contents)
        if kind in ("tensor", "array"):
            tensor = self._tensors[contents].clone()  # detached from the file, which a later save may remove
            return tensor if kind == "tensor" else tensor.numpy()
        if kind == "bytes":
            return self._tensors[contents].numpy().tobytes()
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.decode(key): self.decode(item) for key, item in contents})
        if kind == "defaultdict":
            return defaultdict(_FACTORIES[contents[0]], self.decode({"dict": contents[1]}))
        if kind == "deque":
            return deque(self.decode(contents[1]), maxlen=contents[0])
        if kind == "numpy":
            return np.dtype(contents[0]).type(self.decode(contents[1]))
        if kind == "named":
            return self._named(contents[0], contents[1], self.decode(contents[2]))
        if kind in _RECORDS:
            values = {name: self.decode(item) for name, item in contents.items()}
            shared = {name: intern_ids(values[name]) for name in ("prompt_ids", "completion_ids") if name in values}
            return _RECORDS[kind](**values | shared)
        if isinstance(contents, dict):
            return _SEQUENCES[kind](self._tensors[contents["pool"]][contents["start"] : contents["end"]].tolist())
        return _SEQUENCES[kind](self.decode(item) for item in contents)

    def _named(self, module: str, name: str, plain: Any) -> Any:
        kind = _find(module, name) or _find(self.fallback_module, name)
        if _is_named(kind):
            with suppress(TypeError, ValueError):
                return kind(plain) if issubclass(kind, Enum) else kind._make(plain)
        self.type_changes.add(f"the {name} comes back as a plain {type(plain).__name__}")
        return plain


def _is_named(kind: Any) -> bool:
    """Whether it is the class of an enum or of a named tuple."""
    return isinstance(kind, type) and (issubclass(kind, Enum) or (issubclass(kind, tuple) and hasattr(kind, "_make")))


def _find(module: str, name: str) -> Any:
    """What has this dotted name in a module that is loaded already. A checkpoint never causes an import."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _simpler(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    return value.item() if isinstance(value, np.generic) else tuple(value)
