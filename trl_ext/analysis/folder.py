"""The files by which a run folder describes itself. docs/comparing.md gives their fields."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError

FORMAT = 1
RUN, METRICS, EVALS, GROUPS = "run.json", "metrics.jsonl", "evals.jsonl", "groups.jsonl"
COSTS = ("generated_tokens", "injected_tokens", "seconds")
Record = dict[str, Any]


def write(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replace the file, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    indent = 2 if path.suffix == ".json" else None
    partial.write_text("".join(_line(record, indent) for record in records), encoding="utf-8")
    partial.replace(path)


def append(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(record))


def read(path: Path) -> list[Record]:
    """A missing file has no records. An unfinished last line, as a killed or a running job leaves, is passed over."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Restore it, or train again.") from None
    lines = [text] if path.suffix == ".json" else text.split("\n")
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            newer = record.pop("format") > FORMAT
        except (ValueError, KeyError, TypeError, AttributeError):
            if number == len(lines) and path.suffix != ".json":
                break
            raise UsageError(f"{path}, line {number}: trl-ext did not write this. Restore the file.") from None
        if newer:
            raise UsageError(f"{path} was written by a newer trl-ext. Upgrade trl-ext to open it.")
        records.append(record)
    return records


def plain(value: Any) -> Any:
    """As strict JSON can hold it: a number that is not finite becomes None."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _line(record: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps({"format": FORMAT} | plain(record), indent=indent) + "\n"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @cached_property
    def about(self) -> Record:
        records = read(self.path / RUN)
        if not records:
            raise UsageError(f"{self.path} is not a run folder: it has no {RUN}. Name the output_dir of a run.")
        return records[0]

    @property
    def seed(self) -> int:
        return int(self.about["seed"])

    @cached_property
    def evals(self) -> list[Record]:
        return read(self.path / EVALS)

    @property
    def groups(self) -> list[Record]:
        return read(self.path / GROUPS)

    @cached_property
    def series(self) -> dict[str, dict[int, float]]:
        """Each metric's values, by step."""
        series: dict[str, dict[int, float]] = defaultdict(dict)
        for record in read(self.path / METRICS):
            for name, value in record.items():
                if isinstance(value, int | float):
                    series[name][record["step"]] = value
        return dict(series)
