"""The fields that the records of a run folder must have. A damaged line may be valid JSON and lack some.

The files by which a run folder describes itself. docs/comparing.md gives their fields.

Finds runs, and sorts them into arms: runs that differ only in their seed.
"""

import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.utils.redaction import redact_secrets

_COST_FIELDS = ("generated_tokens", "injected_tokens", "seconds")
RUN_SCHEMA = {"seed": int, "plugins": dict, "recipe": dict}
COMPARISON_SCHEMA = {"arms": [{"name": str, "runs": [str]}]}
_NUMBER = int | float
_FINDING_SCHEMA = dict.fromkeys(("plugin", "name", "evidence", "advice", "setting"), str) | {
    "value": object,
    "grave": bool,
}
OPTIONAL_RUN_SCHEMA = {
    **dict.fromkeys(("settings", "rewards", "traits"), dict),
    "steps": int,
    "outcomes": [{"plugin": str, "idle_reason": str, "time_share": _NUMBER}],
    "findings": [_FINDING_SCHEMA],
}
"""Further fields of `run.json`, which an older one may lack."""
_ROLLOUT_SCHEMA = {"fate": str, "origin": str, "length": int, "tokens": [str], "notes": dict}
_NULLABLE_ROLLOUT_SCHEMA = dict.fromkeys(("reward", "correct", "advantage_before", "advantage", "weights"), object)
_TURN_SCHEMA = dict.fromkeys(("length", "head", "tail"), int) | dict.fromkeys(("reward", "advantage"), _NUMBER | None)
_EPISODE_SCHEMA = {
    "turns": [_TURN_SCHEMA | {"state": str | None}],
    "results": [{"text": str, "more": int}],
    "own_prompt": str,
}


def matches_schema(value: Any, shape: Any) -> bool:
    """A shape is a type, a list of one shape for all items, or a dict of the fields that must be there."""
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            name in value and matches_schema(value[name], shape[name]) for name in shape
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(matches_schema(item, shape[0]) for item in value)
    return isinstance(value, shape)


def is_metrics_record(record: dict[str, Any]) -> bool:
    """It has its step, and all of the running totals or none."""
    totals = dict.fromkeys(_COST_FIELDS, _NUMBER) if record.keys() & _COST_FIELDS else {}
    return matches_schema(record, {"step": int, **totals})


def is_group_record(record: dict[str, Any]) -> bool:
    if not matches_schema(
        record, {"step": int, "prompt_id": int, "prompt": str, "rows": [_ROLLOUT_SCHEMA | _NULLABLE_ROLLOUT_SCHEMA]}
    ):
        return False
    return all(_is_valid_episode(row) for row in record["rows"] if row.keys() & _EPISODE_SCHEMA.keys())


def _is_valid_episode(row: dict[str, Any]) -> bool:
    """Its turns account for all of its tokens, and each has a result before and after it."""
    if not matches_schema(row, _EPISODE_SCHEMA):
        return False
    shown = sum(turn["head"] + turn["tail"] for turn in row["turns"])
    return shown == len(row["tokens"]) and len(row["results"]) == len(row["turns"]) + 1


def has_evaluation_protocol(record: dict[str, Any]) -> bool:
    """Whether an evaluation says what it was made on."""
    return matches_schema(record, {"protocol": object, "samples": int, "overall": {"prompts": int}})


def is_evaluation_record(record: dict[str, Any]) -> bool:
    """Whether an evaluation has its step and all of its scores too."""
    if not has_evaluation_protocol(record) or not matches_schema(record, {"step": int, "by": dict}):
        return False
    scores = {name: dict.fromkeys(("mean", "low", "high"), _NUMBER) for name in record["overall"]} | {"prompts": int}
    columns = list(record["by"].values())
    if not matches_schema(columns, [dict]):
        return False
    return matches_schema([record["overall"], *(part for column in columns for part in column.values())], [scores])


RECORD_FORMAT = 1
RUN_FILE, METRICS_FILE, EVALS_FILE, GROUPS_FILE = "run.json", "metrics.jsonl", "evals.jsonl", "groups.jsonl"
PRIVATE_GROUPS_FILE = f"_{GROUPS_FILE}"
"""Where a run from Python keeps its sample of prompts and completions."""
COST_FIELDS = _COST_FIELDS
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
        if not matches_schema(records[0], RUN_SCHEMA):
            raise UsageError(
                f"{self.path / RUN_FILE} is damaged: it lacks a seed, plugins or a recipe. Restore the file."
            )
        return {"finished": False, "versions": {}} | records[0]

    @property
    def seed(self) -> int:
        return int(self.metadata["seed"])

    @cached_property
    def evals(self) -> list[Record]:
        return read_records(self.path / EVALS_FILE, has_evaluation_protocol)

    @property
    def groups(self) -> list[Record]:
        return read_records(
            self.path / (PRIVATE_GROUPS_FILE if self.metadata.get("from_python") else GROUPS_FILE),
            is_group_record,
        )

    @cached_property
    def series(self) -> dict[str, dict[int, float]]:
        """Each metric's values, by step."""
        series = defaultdict(dict, to_metric_series(read_records(self.path / METRICS_FILE, is_metrics_record)))
        for summary in filter(is_evaluation_record, self.evals):  # in case its line of the metrics is lost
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


COMPARISON_FILE = "comparison.json"
INCIDENTAL_KEYS = ("seed", "data_seed", "output_dir", "run_name", "resume_from_checkpoint", "overwrite_output_dir")
"""Keys that do not make a run another experiment."""


@dataclass(frozen=True)
class Arm:
    name: str
    runs: list[RunFolder]


def write_comparison_index(root: Path, arms: Sequence[Arm]) -> None:
    listed = [{"name": arm.name, "runs": [run.path.relative_to(root).as_posix() for run in arm.runs]} for arm in arms]
    write_records(root / COMPARISON_FILE, [{"arms": listed}])


def find_arms(paths: Sequence[str]) -> list[Arm]:
    """The arms under these folders, the baseline first. A comparison's folder gives the arms that it lists."""
    found: dict[RunFolder, str | None] = {}
    for path in map(Path, paths):
        under = _find_runs(path.expanduser().resolve())
        if not under:
            raise UsageError(f"There is no run in {path}. Name an output_dir of trl-ext train or trl-ext compare.")
        found |= under
    alike: dict[str, list[RunFolder]] = {}
    for run, name in found.items():
        alike.setdefault(json.dumps([name, _experiment_settings(run)], sort_keys=True), []).append(run)
    arms: list[Arm] = []
    for unnamed in move_baseline_first([Arm("", runs) for runs in alike.values()]):
        runs, seeds = unnamed.runs, dict[int, RunFolder]()
        for run in runs:
            if (twin := seeds.setdefault(run.seed, run)) is not run:
                raise UsageError(f"{twin.path} and {run.path} have one recipe and one seed. Leave one of them out.")
        arms.append(
            Arm(_make_name_unique(redact_secrets(found[runs[0]]) or _default_arm_name(runs[0], arms), arms), runs)
        )
    return arms


def move_baseline_first(arms: Sequence[Arm]) -> list[Arm]:
    """Move the arm without plugins to the front. Of several, prefer one that another arm only adds plugins to."""
    treated = [arm.runs[0] for arm in arms if arm.runs[0].metadata["plugins"]]
    plain = [arm for arm in arms if arm.runs[0] not in treated]
    controls = [arm for arm in plain if any(not _changed_keys(run, arm.runs[0]) for run in treated)]
    return sorted(arms, key=lambda arm: arm is not (controls or plain or arms)[0])


def _find_runs(path: Path) -> dict[RunFolder, str | None]:
    found: dict[RunFolder, str | None] = {}
    for parent, children, files in os.walk(path):
        children.sort()
        if COMPARISON_FILE in files:
            for index in read_records(Path(parent, COMPARISON_FILE)):
                if not matches_schema(index, COMPARISON_SCHEMA):
                    raise UsageError(
                        f"{Path(parent, COMPARISON_FILE)} is damaged. Delete it, and run trl-ext compare again."
                    )
                found |= {RunFolder(Path(parent, run)): arm["name"] for arm in index["arms"] for run in arm["runs"]}
            children.clear()
        elif RUN_FILE in files:
            found[RunFolder(Path(parent))] = None
    return {run: name for run, name in found.items() if (run.path / RUN_FILE).is_file()}


def _experiment_settings(run: RunFolder) -> Mapping[str, Any]:
    return {key: value for key, value in redact_secrets(run.metadata["recipe"]).items() if key not in INCIDENTAL_KEYS}


def _changed_keys(run: RunFolder, other: RunFolder) -> list[str]:
    """The keys in which two runs' recipes differ, other than `plugins`."""
    ours, theirs = _experiment_settings(run), _experiment_settings(other)
    return [key for key in {**ours, **theirs} if key != "plugins" and ours.get(key) != theirs.get(key)]


def _default_arm_name(run: RunFolder, earlier: Sequence[Arm]) -> str:
    """Its plugins, and the keys in which it differs from the first arm."""
    keys = _changed_keys(run, earlier[0].runs[0]) if earlier else []
    changed = [f"{key}={_experiment_settings(run).get(key)}" for key in keys]
    return ", ".join([" + ".join(run.metadata["plugins"]) or "plain GRPO", *changed])[:80]


def _make_name_unique(name: str, earlier: Sequence[Arm]) -> str:
    return f"{name} ({len(earlier) + 1})" if any(arm.name == name for arm in earlier) else name
