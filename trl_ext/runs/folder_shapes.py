"""The fields that the records of a run folder must have. A damaged line may be valid JSON and lack some."""

from typing import Any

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
