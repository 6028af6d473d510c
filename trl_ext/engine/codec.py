"""Nested Python values as JSON and safetensors, never pickle, so that opening a checkpoint runs no code.

Whatever JSON would change or lose becomes `{"<type>": contents}`. Long runs of numbers go into two shared arrays.
"""

import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from trl_ext.types import Group, Rollout

_RECORDS = {"Rollout": Rollout, "Group": Group}
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_POOLS = {"int": np.int64, "float": np.float64}
_SHORTEST_POOLED = 16


class Encoder:
    """`encode` any number of values, then `write` a document made of the results."""

    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._pools: dict[str, list[Any]] = {name: [] for name in _POOLS}
        self._pooled = dict.fromkeys(_POOLS, 0)

    def encode(self, value: Any) -> Any:
        kind = type(value).__name__
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, torch.Tensor):
            return {"tensor": self._keep(value.detach().cpu().contiguous().clone())}
        if isinstance(value, np.ndarray):
            return {"array": self._keep(torch.from_numpy(value.copy()))}
        if isinstance(value, dict):
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, Rollout | Group):
            names = [f.name for f in fields(value) if not (f.name == "mask" and all(getattr(value, f.name)))]
            return {kind: {name: self.encode(getattr(value, name)) for name in names}}
        if type(value) is _SEQUENCES.get(kind):
            return {kind: self._pool(list(value)) or [self.encode(item) for item in value]}
        raise TypeError(f"a {kind} cannot be saved; use numbers, strings, lists, tuples, sets, dicts or arrays")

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


class Decoder:
    """Reads `document`, whose encoded parts go through `decode`."""

    def __init__(self, stem: Path) -> None:
        self.document = json.loads(stem.with_suffix(".json").read_text(encoding="utf-8"))
        self._tensors = load_file(stem.with_suffix(".safetensors"))

    def decode(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, contents),) = value.items()
        if kind == "float":
            return float(contents)
        if kind in ("tensor", "array"):
            tensor = self._tensors[contents].clone()  # detached from the file, which a later save may remove
            return tensor if kind == "tensor" else tensor.numpy()
        if kind == "dict":
            return {self.decode(key): self.decode(item) for key, item in contents}
        if kind in _RECORDS:
            return _RECORDS[kind](**{name: self.decode(item) for name, item in contents.items()})
        if isinstance(contents, dict):
            return _SEQUENCES[kind](self._tensors[contents["pool"]][contents["start"] : contents["end"]].tolist())
        return _SEQUENCES[kind](self.decode(item) for item in contents)
