"""Validates what hooks return, and detects whether a hook changed anything.

Each `check_` function returns the result in the form that the pipeline uses, or raises a `TypeError` or `ValueError`.
`PluginRegistry.call` adds the plugin, the hook and the step to the message, so "it" in a message is the hook.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from trl_ext.api.plugin import AuxiliaryModel, Comparison, Finding, Needs
from trl_ext.api.types import Advantage, Group, Request, Rollout, flatten_groups, with_context
from trl_ext.errors import describe_unknown
from trl_ext.utils.packed import PackedValues, get_packed_field


def ignore_result(result: object) -> None:
    """Accept anything, for a hook whose result is not used."""


def check_needs(result: object) -> Needs:
    """Check the result of `setup`. None becomes the default `Needs`."""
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
    """Check the result of `diagnose`."""
    if not isinstance(result, Sequence) or not all(isinstance(finding, Finding) for finding in result):
        raise TypeError("it must return a list of Findings")
    for finding in result:
        if not all(isinstance(text, str) for text in (finding.name, finding.evidence, finding.advice, finding.setting)):
            raise TypeError("a Finding's name, evidence, advice and setting must be strings")
    return [replace(finding, grave=bool(finding.grave)) for finding in result]


def check_prompt_count(result: Any, maximum: int) -> int:
    """Check the result of `count_prompts`."""
    if not 1 <= operator.index(result) <= maximum:
        raise ValueError(f"it must return a number from 1 to {maximum}, not {result}")
    return operator.index(result)


def check_drawn_groups(result: object, count: int, sampled: Callable[[], Sequence[Group]]) -> list[Group]:
    """Check the result of `draw_groups`. `sampled` returns the groups that the batch has sampled."""
    known = set(map(id, sampled()))
    if not isinstance(result, Sequence) or len(result) > count or not known.issuperset(map(id, result)):
        raise TypeError(f"it must return a list of at most {count} groups, as run.draw or run.draw_until gave them")
    return list(result)


def check_requests(result: object, count: int) -> list[Request]:
    """Check the result of `shape_requests`."""
    if not isinstance(result, Sequence) or len(result) != count or not all(isinstance(r, Request) for r in result):
        raise TypeError(f"it must return {count} Requests, as many as it was given")
    return list(result)


def check_estimates(result: Any, groups: Sequence[Group]) -> list[Advantage]:
    """Check the result of `estimate_advantages`, and return the advantages of all the groups as one list."""
    result = [list(values) for values in result]
    if [len(values) for values in result] != [len(group.rollouts) for group in groups]:
        raise ValueError("it must return a list for each group, with an advantage for each rollout")
    values = [value for group_values in result for value in group_values]
    return [_check_advantage(value, rollout) for value, rollout in zip(values, flatten_groups(groups)[0], strict=True)]


def _check_advantage(value: Any, rollout: Rollout) -> Advantage:
    """Check one rollout's advantage, and return it as a float or a tuple of floats."""
    is_per_token = isinstance(value, Sequence)
    numbers = tuple(map(float, value if is_per_token else [value]))
    if is_per_token and len(numbers) != len(rollout.completion_ids):
        raise ValueError(f"an advantage has {len(numbers)} entries for {len(rollout.completion_ids)} tokens")
    if not all(map(math.isfinite, numbers)):
        raise ValueError("an advantage is not finite")
    return numbers if is_per_token else numbers[0]


def check_filtered_prompts(result: Any, allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Check the result of `filter_prompts`, and return it as a boolean mask over the dataset, like `allowed`."""
    ids, kept = np.asarray(result), np.zeros_like(allowed)
    if not ids.size:
        return kept
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= len(kept) or not allowed[ids].all():
        raise ValueError("it must return some of the candidates' ids")
    kept[ids] = True
    return kept


def check_selected_prompts(result: Any, count: int, allowed: NDArray[np.bool_]) -> list[int]:
    """Check the result of `select_prompts`. `allowed` is a boolean mask of the candidates."""
    ids = [operator.index(prompt_id) for prompt_id in result]
    if len(ids) != count or len(set(ids)) != count:
        raise ValueError(
            f"it must return {count} distinct ids, but returned {len(ids)}, of which {len(set(ids))} are distinct"
        )
    if invalid := [prompt_id for prompt_id in ids if not 0 <= prompt_id < len(allowed) or not allowed[prompt_id]]:
        raise ValueError(f"id {invalid[0]} is not among the candidates")
    return ids


def check_bool(result: object) -> bool:
    """Check the result of `keep_group`."""
    if not isinstance(result, bool | np.bool_):
        raise TypeError(f"it must return True or False, not {result!r}")
    return bool(result)


def check_groups(result: object, objectives: Collection[str]) -> list[Group]:
    """Check a list of groups, and return the non-empty ones. `objectives` names the plugins that have that hook."""
    if not isinstance(result, Sequence) or not all(isinstance(group, Group) for group in result):
        raise TypeError("it must return a list of Groups")
    for group in result:
        for rollout in group.rollouts:
            _check_rollout(rollout, objectives)
    return [group for group in result if group.rollouts]


def check_same_rollouts(result: object, objectives: Collection[str], before: Sequence[Group]) -> list[Group]:
    """Check a list of groups, which must have the same prompts and completions as `before`."""
    after = check_groups(result, objectives)
    if _token_ids(after) != _token_ids(before):
        raise ValueError("it must keep the groups and their rollouts; add or drop rollouts in edit_groups")
    return after


def check_named_rewards(result: object, objectives: Collection[str], before: Sequence[Group]) -> list[Group]:
    """Check the result of `shape_rewards` under `normalize_then_sum`, which ignores changes to the total alone."""
    after = check_same_rollouts(result, objectives, before)
    for old, new in zip(flatten_groups(before)[0], flatten_groups(after)[0], strict=True):
        if new.reward not in (None, old.reward) and new.rewards == old.rewards:
            raise ValueError(
                "it changes only the total reward, which normalize_then_sum ignores; use sum_then_normalize"
            )
    return after


def check_shaped_advantages(result: object, objectives: Collection[str], before: Sequence[Group]) -> list[Group]:
    """Check the result of `shape_advantages`."""
    after = check_same_rollouts(result, objectives, before)
    if any(rollout.advantage is None for group in after for rollout in group.rollouts):
        raise ValueError("it left a rollout without an advantage")
    return after


def _token_ids(groups: Sequence[Group]) -> list[list[tuple[tuple[int, ...], ...]]]:
    """Return the prompt and completion ids of each rollout, by group."""
    return [[(rollout.prompt_ids, rollout.completion_ids) for rollout in group.rollouts] for group in groups]


def _check_rollout(rollout: object, objectives: Collection[str]) -> None:
    """Raise an error if a rollout from a plugin cannot be trained on."""
    if not isinstance(rollout, Rollout):
        raise TypeError(f"a group holds a {type(rollout).__name__}, not a Rollout")
    if not rollout.prompt_ids or not rollout.completion_ids:
        raise ValueError("a rollout has an empty prompt or completion")
    for name in ("reward", "advantage", "behaviour_logps", "weight", "kl_weight"):
        value = get_packed_field(rollout, name)
        if value is None:
            continue
        is_finite = np.isfinite(value.array).all() if type(value) is PackedValues else math.isfinite(value)
        if not is_finite:
            raise ValueError(f"a rollout's {name} is not finite")
    if rollout.context_ids is not None:
        if not rollout.context_ids:
            raise ValueError("a rollout has an empty context")
        with_context(rollout, rollout.context_ids)  # raises an error for an episode that cannot have a context
    if rollout.weight < 0:
        raise ValueError("a rollout's weight is negative")
    if rollout.objective is not None and rollout.objective not in objectives:
        raise ValueError(
            f"a rollout names the objective {rollout.objective!r}, but no plugin of that name has the hook"
        )


HOOKS_WITH_EFFECTS = (
    *("count_prompts", "draw_groups", "filter_prompts", "select_prompts", "shape_requests", "edit_groups"),
    *("shape_rewards", "estimate_advantages", "shape_advantages"),
    *("token_values", "token_weights", "objective", "extra_loss"),
)
"""The hooks that `has_changed` handles. `keep_group` is not one, because dropped groups are always counted."""


def has_changed(hook: str, arguments: Mapping[str, Any], result: Any) -> Any:
    """Return whether a hook changed anything. The summary uses this for plugins that do not call `Run.count`.

    For `token_weights` the answer is a tensor, to avoid waiting for the device.

    Args:
        hook: The hook's name.
        arguments: The arguments that the hook received.
        result: The hook's result, after it was checked.
    """
    match hook:
        case "count_prompts":
            return result != arguments["count"]
        case "filter_prompts":
            return result.sum() < len(arguments["candidates"])
        case "shape_requests":
            return result != arguments["requests"]
        case "edit_groups" | "shape_rewards" | "shape_advantages":
            return _rollouts_differ(arguments["groups"], result)
        case "token_weights":
            return ((result != 1) & arguments["tokens"].mask).any()
    return True  # the other hooks replace a default or add something, which always counts as a change


def _rollouts_differ(before: Sequence[Group], after: Sequence[Group]) -> bool:
    """Return whether the groups' rollouts differ in anything other than `meta`, which does not affect training."""
    (old_rollouts, old_groups), (new_rollouts, new_groups) = flatten_groups(before), flatten_groups(after)
    pairs = zip(old_rollouts, new_rollouts, strict=False)
    return old_groups != new_groups or any(new is not old and new != old.replace(meta=new.meta) for old, new in pairs)
