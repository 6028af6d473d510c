"""Checks on what hooks return. Each raises a plain error, to which the pipeline adds the plugin, hook and step.

Tells from a hook's result whether it changed anything, for a plugin that does not count its own effects.
"""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from trl_ext.api.plugin import AuxiliaryModel, Comparison, Finding, Needs
from trl_ext.api.types import Advantage, Group, Request, Rollout, flatten_groups, with_context
from trl_ext.errors import describe_unknown
from trl_ext.utils.packed import PackedValues, get_packed_field


def ignore_result(result: object) -> None:
    """For a hook whose result is ignored."""


def check_needs(result: object) -> Needs:
    if not isinstance(result, Needs | None):
        raise TypeError(f"it must return Needs or None, not {type(result).__name__}")
    for name in ("columns", "solutions", "traits", "unused_hooks", "conflicts", "after", "before"):
        value = getattr(result, name, ())
        if isinstance(value, str):
            raise TypeError(f"Needs.{name} must be a tuple, such as ({value!r},)")
    scopes = get_args(Needs.__annotations__["token_scope"])
    if result and result.token_scope not in scopes:
        raise ValueError(describe_unknown("token_scope", result.token_scope, scopes))
    if result and not all(isinstance(model, AuxiliaryModel) for model in (result.models or {}).values()):
        raise TypeError("each of Needs.models must be a Frozen, a Snapshot or a MovingAverage")
    if result and not isinstance(result.comparison, Comparison | None):
        raise TypeError("Needs.comparison must be a TopK or a Divergence")
    return result or Needs()


def check_findings(result: object) -> list[Finding]:
    if not isinstance(result, Sequence) or not all(isinstance(finding, Finding) for finding in result):
        raise TypeError("it must return a list of Findings")
    for finding in result:
        if not all(isinstance(text, str) for text in (finding.name, finding.evidence, finding.advice, finding.setting)):
            raise TypeError("a Finding's name, evidence, advice and setting must be strings")
    return [replace(finding, grave=bool(finding.grave)) for finding in result]


def check_prompt_count(result: Any, most: int) -> int:
    if not 1 <= operator.index(result) <= most:
        raise ValueError(f"it must return a number from 1 to {most}, not {result}")
    return operator.index(result)


def check_requests(result: object, count: int) -> list[Request]:
    if not isinstance(result, Sequence) or len(result) != count or not all(isinstance(r, Request) for r in result):
        raise TypeError(f"it must return {count} Requests, as many as it was given")
    return list(result)


def check_estimates(result: Any, groups: Sequence[Group]) -> list[Advantage]:
    """The advantages of all the groups' rows, as one list."""
    result = [list(values) for values in result]
    if [len(values) for values in result] != [len(group.rollouts) for group in groups]:
        raise ValueError("it must return a list for each group, with an advantage for each row")
    values = [value for of_group in result for value in of_group]
    return [_advantage(value, row) for value, row in zip(values, flatten_groups(groups)[0], strict=True)]


def _advantage(value: Any, row: Rollout) -> Advantage:
    is_per_token = isinstance(value, Sequence)
    numbers = tuple(map(float, value if is_per_token else [value]))
    if is_per_token and len(numbers) != len(row.completion_ids):
        raise ValueError(f"an advantage has {len(numbers)} entries for {len(row.completion_ids)} tokens")
    if not all(map(math.isfinite, numbers)):
        raise ValueError("an advantage is not finite")
    return numbers if is_per_token else numbers[0]


def check_filtered_prompts(result: Any, allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The ids as a mask like `allowed`."""
    ids, kept = np.asarray(result), np.zeros_like(allowed)
    if not ids.size:
        return kept
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= len(kept) or not allowed[ids].all():
        raise ValueError("it must return some of the candidates' ids")
    kept[ids] = True
    return kept


def check_selected_prompts(result: Any, count: int, allowed: NDArray[np.bool_]) -> list[int]:
    ids = [operator.index(prompt_id) for prompt_id in result]
    if len(ids) != count or len(set(ids)) != count:
        raise ValueError(
            f"it must return {count} distinct ids, but returned {len(ids)}, of which {len(set(ids))} differ"
        )
    if strays := [prompt_id for prompt_id in ids if not 0 <= prompt_id < len(allowed) or not allowed[prompt_id]]:
        raise ValueError(f"id {strays[0]} is not among the candidates")
    return ids


def check_bool(result: object) -> bool:
    if not isinstance(result, bool | np.bool_):
        raise TypeError(f"it must return True or False, not {result!r}")
    return bool(result)


def check_groups(result: object, objectives: Collection[str]) -> list[Group]:
    """The groups that hold any rollouts."""
    if not isinstance(result, Sequence) or not all(isinstance(group, Group) for group in result):
        raise TypeError("it must return a list of Groups")
    for group in result:
        for rollout in group.rollouts:
            _rollout(rollout, objectives)
    return [group for group in result if group.rollouts]


def check_same_rollouts(result: object, objectives: Collection[str], before: Sequence[Group]) -> list[Group]:
    after = check_groups(result, objectives)
    if _tokens(after) != _tokens(before):
        raise ValueError("it must keep the groups and their rows; add or drop rows in edit_groups")
    return after


def check_named_rewards(result: object, objectives: Collection[str], before: Sequence[Group]) -> list[Group]:
    after = check_same_rollouts(result, objectives, before)
    for old, new in zip(flatten_groups(before)[0], flatten_groups(after)[0], strict=True):
        if new.reward not in (None, old.reward) and new.rewards == old.rewards:
            raise ValueError(
                "it changes only the total reward, which normalize_then_sum ignores; use sum_then_normalize"
            )
    return after


def check_shaped_advantages(result: object, objectives: Collection[str], before: Sequence[Group]) -> list[Group]:
    after = check_same_rollouts(result, objectives, before)
    if any(rollout.advantage is None for group in after for rollout in group.rollouts):
        raise ValueError("it left a row without an advantage")
    return after


def _tokens(groups: Sequence[Group]) -> list[list[tuple[tuple[int, ...], ...]]]:
    return [[(rollout.prompt_ids, rollout.completion_ids) for rollout in group.rollouts] for group in groups]


def _rollout(rollout: object, objectives: Collection[str]) -> None:
    if not isinstance(rollout, Rollout):
        raise TypeError(f"a group holds a {type(rollout).__name__}, not a Rollout")
    if not rollout.prompt_ids or not rollout.completion_ids:
        raise ValueError("a rollout has an empty prompt or completion")
    for name in ("reward", "advantage", "behaviour_logps", "weight", "kl_weight"):
        value = get_packed_field(rollout, name)
        if value is not None and not (
            np.isfinite(value.array).all() if type(value) is PackedValues else math.isfinite(value)
        ):
            raise ValueError(f"a rollout's {name} is not finite")
    if rollout.context_ids is not None:
        if not rollout.context_ids:
            raise ValueError("a rollout has an empty context")
        with_context(rollout, rollout.context_ids)  # refuses a row that can have none
    if rollout.weight < 0:
        raise ValueError("a rollout's weight is negative")
    if rollout.objective is not None and rollout.objective not in objectives:
        raise ValueError(
            f"a rollout names the objective {rollout.objective!r}, but no plugin of that name has the hook"
        )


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
