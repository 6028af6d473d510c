"""Read and write run folders, and group runs into the arms of a comparison.

A run folder is the `output_dir` of one training run. It holds `run.json` and three JSON Lines files, whose fields are
listed in docs/comparing.md. A damaged line can still be valid JSON, so records are checked against schemas.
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

logger = logging.getLogger("trl_ext")

Record = dict[str, Any]

RECORD_FORMAT = 1
"""The version number that is saved in every record as `format`."""
RUN_FILE, METRICS_FILE, EVALS_FILE, GROUPS_FILE = "run.json", "metrics.jsonl", "evals.jsonl", "groups.jsonl"
PRIVATE_GROUPS_FILE = f"_{GROUPS_FILE}"
"""Replaces `GROUPS_FILE` in a run started from Python. The underscore keeps `push_to_hub` from uploading it."""
HELD_OUT_FILE = "_held_out.parquet"
"""The held-out rows of a run started from Python."""
COMPARISON_FILE = "comparison.json"
"""Lists the arms of a comparison, and the run folders of each arm."""
COST_FIELDS = ("generated_tokens", "injected_tokens", "seconds")
"""What a run has spent so far. `metrics.jsonl` holds these as running totals."""
NOT_FINITE = "not_finite"
"""The name of a derived metric, which is 1 at each step whose logged loss or gradient norm was NaN or infinite."""
INCIDENTAL_KEYS = ("seed", "data_seed", "output_dir", "run_name", "resume_from_checkpoint", "overwrite_output_dir")
"""Recipe keys that may differ between the runs of one experiment."""

NUMBER = int | float
RUN_SCHEMA = {"seed": int, "plugins": dict, "recipe": dict}
COMPARISON_SCHEMA = {"arms": [{"name": str, "runs": [str]}]}

_FINDING_SCHEMA = dict.fromkeys(("plugin", "name", "evidence", "advice", "setting"), str) | {
    "value": object,
    "grave": bool,
}
OPTIONAL_RUN_SCHEMA = {
    **dict.fromkeys(("settings", "rewards", "traits"), dict),
    "steps": int,
    "outcomes": [{"plugin": str, "idle_reason": str, "time_share": NUMBER}],
    "findings": [_FINDING_SCHEMA],
}
"""The fields of `run.json` that an older run folder may lack."""
_ROLLOUT_SCHEMA = {"fate": str, "origin": str, "length": int, "tokens": [str], "notes": dict}
_NULLABLE_ROLLOUT_SCHEMA = dict.fromkeys(("reward", "correct", "advantage_before", "advantage", "weights"), object)
_TURN_SCHEMA = dict.fromkeys(("length", "head", "tail"), int) | dict.fromkeys(("reward", "advantage"), NUMBER | None)
_EPISODE_SCHEMA = {
    "turns": [_TURN_SCHEMA | {"state": str | None}],
    "results": [{"text": str, "more": int}],
    "own_prompt": str,
}


@dataclass(frozen=True)
class RunFolder:
    """Read access to the records of one run. All but `groups` are read once and cached."""

    path: Path

    @cached_property
    def metadata(self) -> Record:
        """The contents of `run.json`: the recipe, settings, plugins and seed, and whether the run finished."""
        records = read_records(self.path / RUN_FILE)
        if not records:
            raise UsageError(f"{self.path} is not a run folder: it has no {RUN_FILE}. Give the output_dir of a run.")
        if not matches_schema(records[0], RUN_SCHEMA):
            raise UsageError(
                f"{self.path / RUN_FILE} is damaged: it lacks a seed, plugins or a recipe. Restore the file."
            )
        return {"finished": False, "versions": {}} | records[0]

    @property
    def seed(self) -> int:
        return int(self.metadata["seed"])

    @property
    def label(self) -> str:
        """The words that tell this run from the others of its arm. A stock run has no known seed."""
        return "" if self.metadata["seed"] is None else f", seed {self.seed}"

    @cached_property
    def evals(self) -> list[Record]:
        """The summary of each held-out evaluation, in order. Only `is_evaluation_record` checks the scores in one."""
        return read_records(self.path / EVALS_FILE, has_evaluation_protocol)

    @property
    def groups(self) -> list[Record]:
        """The sample groups that were saved for the report."""
        name = PRIVATE_GROUPS_FILE if self.metadata.get("from_python") else GROUPS_FILE
        return read_records(self.path / name, is_group_record)

    @cached_property
    def series(self) -> dict[str, dict[int, float]]:
        """Each metric's values by step. Held-out pass@1 and the running totals are filled in where a line was lost."""
        series = defaultdict(dict, to_metric_series(read_records(self.path / METRICS_FILE, is_metrics_record)))
        for summary in filter(is_evaluation_record, self.evals):  # its line in the metrics file may be lost
            if "pass@1" in summary["overall"]:
                series["held_out/pass@1"].setdefault(summary["step"], summary["overall"]["pass@1"]["mean"])
                series["step"][summary["step"]] = summary["step"]
        for cost in COST_FIELDS:
            series[cost] = _fill_missing_totals(series[cost], list(series["step"]))
        return {name: dict(sorted(values.items())) for name, values in series.items() if values}


def to_metric_series(records: Iterable[Mapping[str, Any]]) -> dict[str, dict[int, float]]:
    """Convert log records to each metric's values by ascending step.

    Values that are NaN or too large to compute with are left out. For the loss and the gradient norm, the step is then
    recorded under `NOT_FINITE`.
    """
    series: dict[str, dict[int, float]] = {}
    for record in sorted(records, key=lambda record: record["step"]):
        for name, value in record.items():
            if isinstance(value, int | float) and abs(value) < 1e100:
                series.setdefault(name, {})[record["step"]] = value
            elif name in ("loss", "grad_norm") and isinstance(value, float | None):  # NaN is stored as None
                series.setdefault(NOT_FINITE, {})[record["step"]] = 1
    return series


def _fill_missing_totals(totals: dict[int, float], steps: list[int]) -> dict[int, float]:
    """Return a running total for every step. Gaps are interpolated, and the end is extrapolated at the mean rate."""
    missing = [step for step in steps if step not in totals]
    if not missing:
        return totals
    known = dict(sorted(({0: 0.0} | totals).items()))
    last_known, last_step = max(known), max(steps)
    known.setdefault(last_step, known[last_known] * last_step / max(last_known, 1))
    return totals | dict(zip(missing, np.interp(missing, list(known), list(known.values())).tolist(), strict=True))


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replace the file with these records atomically, so that a killed process cannot leave half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    indent = 2 if path.suffix == ".json" else None
    partial.write_text("".join(_serialise_record(record, indent) for record in records), encoding="utf-8")
    partial.replace(path)


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    """Add one record to the end of a JSON Lines file."""
    with path.open("a", encoding="utf-8") as file:
        file.write(_serialise_record(record))


def read_records(path: Path, is_valid: Callable[[Record], bool] | None = None) -> list[Record]:
    """Return the records in a file, or none if the file does not exist.

    Args:
        path: A JSON Lines file, or a `.json` file with one record.
        is_valid: Checks a record. If given, lines that are unreadable or fail the check are skipped with a warning.

    Raises:
        UsageError: If a line is unreadable and `is_valid` is not given, or as `read_numbered_records` does.
    """
    records, damaged = [], []
    for number, record in read_numbered_records(path):
        if record is not None and (is_valid is None or is_valid(record)):
            records.append(record)
        else:
            damaged.append(number)
    if damaged and is_valid is None:
        raise UsageError(f"{path}, line {damaged[0]}: trl-ext did not write this, or it is damaged. Restore the file.")
    warn_of_damaged_lines(path, damaged)
    return records


def read_numbered_records(path: Path) -> Iterator[tuple[int, Record | None]]:
    """Yield the number and the record of each line that is not blank. The record is None if the line is unreadable.

    An unfinished last line, which a killed or running job may leave, is skipped.

    Raises:
        UsageError: If the file cannot be read, or a newer version of trl-ext wrote it.
    """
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
            is_newer = record.pop("format") > RECORD_FORMAT
        except (ValueError, KeyError, TypeError, AttributeError):
            if number < len(texts) or path.suffix == ".json":
                yield number, None
            continue
        if is_newer:
            raise UsageError(f"{path} was written by a newer trl-ext. Upgrade trl-ext to open it.")
        yield number, record


def warn_of_damaged_lines(path: Path, line_numbers: list[int]) -> None:
    """Log one warning that these lines of the file are skipped, if there are any."""
    if line_numbers:
        others = f", and {len(line_numbers) - 1} more" if len(line_numbers) > 1 else ""
        logger.warning(f"{path} is damaged: skipping line {line_numbers[0]}{others}.")


def to_json_safe(value: Any) -> Any:
    """Convert a value to strict JSON types. NaN and infinity become None, and unknown types become strings."""
    if isinstance(value, Mapping):
        return {str(key): to_json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _serialise_record(record: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps({"format": RECORD_FORMAT} | to_json_safe(record), indent=indent) + "\n"


def matches_schema(value: Any, schema: Any) -> bool:
    """Return whether `value` has the structure that `schema` describes.

    A schema is a type, a list that holds the schema of every item, or a dict that maps required keys to their schemas.
    """
    if isinstance(schema, dict):
        return isinstance(value, dict) and all(
            name in value and matches_schema(value[name], schema[name]) for name in schema
        )
    if isinstance(schema, list):
        return isinstance(value, list) and all(matches_schema(item, schema[0]) for item in value)
    return isinstance(value, schema)


def is_metrics_record(record: dict[str, Any]) -> bool:
    """Return whether a record of `metrics.jsonl` is valid: it has a step, and all of the running totals or none."""
    totals = dict.fromkeys(COST_FIELDS, NUMBER) if record.keys() & COST_FIELDS else {}
    return matches_schema(record, {"step": int, **totals})


def is_group_record(record: dict[str, Any]) -> bool:
    """Return whether a record of `groups.jsonl` is valid."""
    rollout_schema = _ROLLOUT_SCHEMA | _NULLABLE_ROLLOUT_SCHEMA
    if not matches_schema(record, {"step": int, "prompt_id": int, "prompt": str, "rows": [rollout_schema]}):
        return False
    return all(_is_valid_episode(rollout) for rollout in record["rows"] if rollout.keys() & _EPISODE_SCHEMA.keys())


def _is_valid_episode(episode: dict[str, Any]) -> bool:
    """Return whether the turns account for all stored tokens, and each turn has a result before and after it."""
    if not matches_schema(episode, _EPISODE_SCHEMA):
        return False
    stored_tokens = sum(turn["head"] + turn["tail"] for turn in episode["turns"])
    return stored_tokens == len(episode["tokens"]) and len(episode["results"]) == len(episode["turns"]) + 1


def has_evaluation_protocol(record: dict[str, Any]) -> bool:
    """Return whether a record of `evals.jsonl` says how the evaluation was made, which a comparison must know."""
    return matches_schema(record, {"protocol": object, "samples": int, "overall": {"prompts": int}})


def is_evaluation_record(record: dict[str, Any]) -> bool:
    """Return whether a record of `evals.jsonl` is complete: it has its protocol, its step and all of its scores."""
    if not has_evaluation_protocol(record) or not matches_schema(record, {"step": int, "by": dict}):
        return False
    scores_schema = {name: dict.fromkeys(("mean", "low", "high"), NUMBER) for name in record["overall"]} | {
        "prompts": int
    }
    columns = list(record["by"].values())
    if not matches_schema(columns, [dict]):
        return False
    return matches_schema(
        [record["overall"], *(subset for column in columns for subset in column.values())], [scores_schema]
    )


@dataclass(frozen=True)
class Arm:
    """The runs of one experiment in a comparison. They differ only in their seed."""

    name: str
    runs: list[RunFolder]


def write_comparison_index(root: Path, arms: Sequence[Arm]) -> None:
    """Write the `COMPARISON_FILE` that lists these arms. Their run folders must be under `root`."""
    entries = [{"name": arm.name, "runs": [run.path.relative_to(root).as_posix() for run in arm.runs]} for arm in arms]
    write_records(root / COMPARISON_FILE, [{"arms": entries}])


def find_arms(paths: Sequence[str]) -> list[Arm]:
    """Find the runs under these folders, and group them into arms with the baseline first.

    The folder of a comparison gives the arms that its `COMPARISON_FILE` lists, under their saved names.

    Raises:
        UsageError: If a folder holds no run, or two runs have the same recipe and seed.
    """
    saved_names: dict[RunFolder, str | None] = {}
    for path in map(Path, paths):
        found = find_runs(path.expanduser().resolve())
        if not found:
            raise UsageError(f"There is no run in {path}. Give the output_dir of trl-ext train or trl-ext compare.")
        saved_names |= found
    by_experiment: dict[str, list[RunFolder]] = {}
    for run, name in saved_names.items():
        by_experiment.setdefault(json.dumps([name, _experiment_settings(run)], sort_keys=True), []).append(run)
    arms: list[Arm] = []
    for unnamed in move_baseline_first([Arm("", runs) for runs in by_experiment.values()]):
        runs, by_seed = unnamed.runs, dict[int, RunFolder]()
        for run in runs:
            if (first := by_seed.setdefault(run.seed, run)) is not run:
                raise UsageError(f"{first.path} and {run.path} have the same recipe and seed. Leave one of them out.")
        arm_name = redact_secrets(saved_names[runs[0]]) or _default_arm_name(runs[0], arms)
        arms.append(Arm(_make_name_unique(arm_name, arms), runs))
    return arms


def move_baseline_first(arms: Sequence[Arm]) -> list[Arm]:
    """Return the arms with the baseline first: the arm without plugins, or else the first arm.

    If several arms have no plugins, prefer one that differs from another arm in nothing but that arm's plugins.
    """
    plugin_runs = [arm.runs[0] for arm in arms if arm.runs[0].metadata["plugins"]]
    plain_arms = [arm for arm in arms if arm.runs[0] not in plugin_runs]
    controls = [arm for arm in plain_arms if any(not _changed_keys(run, arm.runs[0]) for run in plugin_runs)]
    return sorted(arms, key=lambda arm: arm is not (controls or plain_arms or arms)[0])


def find_runs(path: Path) -> dict[RunFolder, str | None]:
    """Map each run folder under `path` to the arm name that a `COMPARISON_FILE` gives it, or else to None."""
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
    """Return the run's recipe without secrets and `INCIDENTAL_KEYS`."""
    return {key: value for key, value in redact_secrets(run.metadata["recipe"]).items() if key not in INCIDENTAL_KEYS}


def _changed_keys(run: RunFolder, other: RunFolder) -> list[str]:
    """Return the keys in which two runs' recipes differ, other than `plugins`."""
    ours, theirs = _experiment_settings(run), _experiment_settings(other)
    return [key for key in {**ours, **theirs} if key != "plugins" and ours.get(key) != theirs.get(key)]


def _default_arm_name(run: RunFolder, earlier_arms: Sequence[Arm]) -> str:
    """Name an arm after its plugins, and after the recipe keys in which it differs from the first arm."""
    keys = _changed_keys(run, earlier_arms[0].runs[0]) if earlier_arms else []
    changed = [f"{key}={_experiment_settings(run).get(key)}" for key in keys]
    return ", ".join([" + ".join(run.metadata["plugins"]) or "plain GRPO", *changed])[:80]


def _make_name_unique(name: str, earlier_arms: Sequence[Arm]) -> str:
    return f"{name} ({len(earlier_arms) + 1})" if any(arm.name == name for arm in earlier_arms) else name
