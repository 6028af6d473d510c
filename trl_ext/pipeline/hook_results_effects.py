"""Tells from a hook's result whether it changed anything, for a plugin that does not count its own effects."""

from collections.abc import Mapping, Sequence
from typing import Any

from trl_ext.api.types import Group, flatten_groups

HOOKS_WITH_EFFECTS = (
    *("count_prompts", "filter_prompts", "select_prompts", "shape_requests", "edit_groups"),
    *("shape_rewards", "estimate_advantages", "shape_advantages"),
    *("token_values", "token_weights", "objective", "extra_loss"),
)
"""`keep_group` is not among them, since the core counts the groups that it drops."""


def has_changed(hook: str, given: Mapping[str, Any], result: Any) -> Any:
    """Whether the checked result differs from what the core would have used. A token hook's answer is a tensor."""
    match hook:
        case "count_prompts":
            return result != given["count"]
        case "filter_prompts":
            return result.sum() < len(given["candidates"])
        case "shape_requests":
            return result != given["requests"]
        case "edit_groups" | "shape_rewards" | "shape_advantages":
            return _rows_differ(given["groups"], result)
        case "token_weights":
            return ((result != 1) & given["tokens"].mask).any()
    return True  # the other hooks take the place of the core's own work, or add to the loss


def _rows_differ(before: Sequence[Group], after: Sequence[Group]) -> bool:
    """A row's `meta` is only a note, so it does not count."""
    (old_rows, old_groups), (new_rows, new_groups) = flatten_groups(before), flatten_groups(after)
    pairs = zip(old_rows, new_rows, strict=False)
    return old_groups != new_groups or any(new is not old and new != old.replace(meta=new.meta) for old, new in pairs)
