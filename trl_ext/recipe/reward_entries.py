"""The entries of `reward_funcs` as they are written: each a name, or `name: {argument: value}`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trl_ext.errors import UsageError, check_each
from trl_ext.runs.folder import to_json_safe
from trl_ext.utils.redaction import redact_secrets


class RewardEntry(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


def parse_reward_entries(listed: Any) -> list[RewardEntry]:
    """`listed` is the value of `reward_funcs`, once the recipe's keys have been validated."""
    return check_each(_parse_reward_entry, listed or ())


def check_arguments_can_be_saved(entry: RewardEntry) -> None:
    """Refuse arguments that `run.json` would not keep as they were written."""
    for argument, value in entry.arguments.items():
        if to_json_safe(value) != value:
            raise UsageError(
                f"Reward {entry.name!r}: argument {argument!r} cannot be saved with the run. Use finite numbers, and "
                "put a mapping's keys in quotes."
            )


def _parse_reward_entry(spec: object) -> RewardEntry:
    entry = {spec: None} if isinstance(spec, str) else spec
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, arguments),) = entry.items()
        if isinstance(name, str) and isinstance(arguments, Mapping | None):
            return RewardEntry(name, arguments or {})
    raise UsageError(
        f"Cannot read the entry {redact_secrets(spec)!r} of reward_funcs. An entry is a name, or "
        "`name: {argument: value}` (in YAML, indent the arguments further than the name)."
    )
