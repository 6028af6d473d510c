"""The files by which a run folder describes itself. docs/comparing.md gives their fields."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.runs import folder_shapes as shapes

RECORD_FORMAT = 1
RUN_FILE, METRICS_FILE, EVALS_FILE, GROUPS_FILE = "run.json", "metrics.jsonl", "evals.jsonl", "groups.jsonl"
PRIVATE_GROUPS_FILE = f"_{GROUPS_FILE}"
"""Where a run from Python keeps its sample of prompts and completions."""
COST_FIELDS = shapes._COST_FIELDS
NOT_FINITE = "not_finite"
"""A series that is 1 at each step whose loss or gradient norm was logged, and was no finite number."""
Record = dict[str, Any]
logger = logging.getLogger("trl_ext")


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replace the file, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    indent = 2 if path.suffix == ".json" else None
    partial.write_text("".join(_serialise_record(record, indent) for record in records), encoding="utf-8")
    partial.replace(path)


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_serialise_record(record))


def read_records(path: Path, is_whole: Callable[[Record], bool] | None = None) -> list[Record]:
    """A missing file has no records. With `is_whole`, damaged lines are skipped with a warning; without, refused."""
    records, damaged = [], []
    for number, record in read_numbered_records(path):
        if record is not None and (is_whole is None or is_whole(record)):
            records.append(record)
        else:
            damaged.append(number)
    if damaged and is_whole is None:
        raise UsageError(f"{path}, line {damaged[0]}: trl-ext did not write this. Restore the file.")
    warn_of_damaged_lines(path, damaged)
    return records


def warn_of_damaged_lines(path: Path, numbers: list[int]) -> None:
    if numbers:
        others = f", and {len(numbers) - 1} more" if len(numbers) > 1 else ""
        logger.warning(f"{path} is damaged: skipping line {numbers[0]}{others}.")


def read_numbered_records(path: Path) -> Iterator[tuple[int, Record | None]]:
    """Each line's number, and its record if any. A killed or running job's unfinished last line is passed over."""
    try:
        contents = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error}. Restore it, or train again.") from None
    texts = [contents] if path.suffix == ".json" else contents.split(b"\n")
    for number, line in enumerate(texts, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.decode("utf-8-sig"))
            newer = record.pop("format") > RECORD_FORMAT
        except (ValueError, KeyError, TypeError, AttributeError):
            if number < len(texts) or path.suffix == ".json":
                yield number, None
            continue
        if newer:
            raise UsageError(f"{path} was written by a newer trl-ext. Upgrade trl-ext to open it.")
        yield number, record


def to_json_safe(value: Any) -> Any:
    """As strict JSON can hold it: a number that is not finite becomes None."""
    if isinstance(value, Mapping):
        return {str(key): to_json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _serialise_record(record: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps({"format": RECORD_FORMAT} | to_json_safe(record), indent=indent) + "\n"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @cached_property
    def metadata(self) -> Record:
        records = read_records(self.path / RUN_FILE)
        if not records:
            raise UsageError(f"{self.path} is not a run folder: it has no {RUN_FILE}. Name the output_dir of a run.")
        if not shapes.matches_schema(records[0], shapes.RUN_SCHEMA):
            raise UsageError(
                f"{self.path / RUN_FILE} is damaged: it lacks a seed, plugins or a recipe. Restore the file."
            )
        return {"finished": False, "versions": {}} | records[0]

    @property
    def seed(self) -> int:
        return int(self.metadata["seed"])

    @cached_property
    def evals(self) -> list[Record]:
        return read_records(self.path / EVALS_FILE, shapes.has_evaluation_protocol)

    @property
    def groups(self) -> list[Record]:
        return read_records(
            self.path / (PRIVATE_GROUPS_FILE if self.metadata.get("from_python") else GROUPS_FILE),
            shapes.is_group_record,
        )

    @cached_property
    def series(self) -> dict[str, dict[int, float]]:
        """Each metric's values, by step."""
        series = defaultdict(dict, to_metric_series(read_records(self.path / METRICS_FILE, shapes.is_metrics_record)))
        for summary in filter(shapes.is_evaluation_record, self.evals):  # in case its line of the metrics is lost
            if "pass@1" in summary["overall"]:
                series["held_out/pass@1"].setdefault(summary["step"], summary["overall"]["pass@1"]["mean"])
                series["step"][summary["step"]] = summary["step"]
        for cost in COST_FIELDS:
            series[cost] = _fill_missing_totals(series[cost], list(series["step"]))
        return {name: dict(sorted(values.items())) for name, values in series.items() if values}


def to_metric_series(records: Iterable[Mapping[str, Any]]) -> dict[str, dict[int, float]]:
    """Each metric's values by ascending step, without NaN and those too large to work with."""
    series: dict[str, dict[int, float]] = {}
    for record in sorted(records, key=lambda record: record["step"]):
        for name, value in record.items():
            if isinstance(value, int | float) and abs(value) < 1e100:
                series.setdefault(name, {})[record["step"]] = value
            elif name in ("loss", "grad_norm") and isinstance(value, float | None):  # `to_json_safe` makes None of NaN
                series.setdefault(NOT_FINITE, {})[record["step"]] = 1
    return series


def _fill_missing_totals(totals: dict[int, float], steps: list[int]) -> dict[int, float]:
    """A running total at each step. One that is lost lies between its neighbours, or goes on at the mean rate."""
    lost = [step for step in steps if step not in totals]
    if not lost:
        return totals
    known = dict(sorted(({0: 0.0} | totals).items()))
    last, end = max(known), max(steps)
    known.setdefault(end, known[last] * end / max(last, 1))
    return totals | dict(zip(lost, np.interp(lost, list(known), list(known.values())).tolist(), strict=True))
