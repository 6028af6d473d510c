"""Refuses plugins that cannot work with one another, with the settings, or with the data."""

from __future__ import annotations

import math
from collections.abc import Sequence, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

from trl_ext.engine.hooks import HOOKS
from trl_ext.errors import UsageError, require_columns, unknown
from trl_ext.types import Group

if TYPE_CHECKING:
    from trl_ext.engine.pipeline import Pipeline


def check_size(dataset: Any, args: Any) -> None:
    """Stock TRL would train for no steps, and say nothing. Of a stream, one batch is read. `args` may be None."""
    prompts = 1 if args is None else args.generation_batch_size // args.num_generations
    if dataset is None:
        return
    size = len(dataset) if isinstance(dataset, Sized) else sum(1 for _ in islice(dataset, prompts))
    if not size:
        raise UsageError("The training set is empty. Check the file, the split and any filter.")
    if size < prompts:
        raise UsageError(
            f"The training set has {size} prompts, but one batch takes {prompts} "
            "(generation_batch_size / num_generations). Add prompts, or lower the batch size."
        )


def check(pipeline: Pipeline) -> None:
    """Call it after every `setup`."""
    claims = {f"own {hook}": pipeline.hooks.owners(hook) for hook in ("select_prompts", "estimate_advantages")}
    for what, names in (claims | {"replace the whole loss": pipeline.whole_loss_owners}).items():
        if len(names) > 1:
            raise UsageError(f"Plugins {names[0]!r} and {names[1]!r} clash: only one plugin can {what}. Remove one.")
    for check_one in (_check_conflicts, _check_order, _check_settings, _check_data):
        for name in pipeline.plugins:
            check_one(pipeline, name)


def _meant(pipeline: Pipeline, name: str, entries: Sequence[str]) -> list[str]:
    """The run's other plugins that these names of plugins and hooks stand for."""
    named = {other for entry in entries for other in (pipeline.hooks.owners(entry) if entry in HOOKS else [entry])}
    return [other for other in pipeline.plugins if other in named and other != name]


def _check_conflicts(pipeline: Pipeline, name: str) -> None:
    needs = pipeline.needs[name]
    for entry in (*needs.conflicts, *needs.before, *needs.after):
        if "_" in entry and entry not in (*HOOKS, *pipeline.plugins):  # plugins' names have hyphens
            raise UsageError(f"Plugin {name!r}, in its Needs: {unknown('hook', entry, HOOKS)}")
    for other in _meant(pipeline, name, needs.conflicts):
        raise UsageError(f"Plugins {name!r} and {other!r} clash: one would undo the other's work. Remove one.")


def _check_order(pipeline: Pipeline, name: str) -> None:
    def precedes(first: str, second: str) -> bool:
        before, after = pipeline.needs[first].before, pipeline.needs[second].after
        return second in _meant(pipeline, first, before) or first in _meant(pipeline, second, after)

    order = list(pipeline.plugins)
    for later in (other for other in order[order.index(name) + 1 :] if precedes(other, name)):
        if precedes(name, later):
            raise UsageError(f"Plugins {name!r} and {later!r} clash: each must come before the other. Remove one.")
        raise UsageError(f"Plugin {later!r} must act before {name!r}, or some work is lost. List {later!r} first.")


def _check_settings(pipeline: Pipeline, name: str) -> None:
    args = pipeline.args
    if args.multi_objective_aggregation == "normalize_then_sum" and (
        pipeline.needs[name].total_reward or name in pipeline.hooks.owners("estimate_advantages")
    ):
        raise UsageError(
            f"Plugin {name!r} works on the total reward, which normalize_then_sum ignores. "
            "Set multi_objective_aggregation to sum_then_normalize."
        )
    steps = args.steps_per_generation // math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
    if pipeline.needs[name].whole_groups and steps > pipeline.batch_prompts:
        raise UsageError(
            f"Plugin {name!r} needs whole groups in each optimiser step, but a batch of {pipeline.batch_prompts} is "
            f"spread over {steps}. Raise gradient_accumulation_steps."
        )
    lost = {
        "the vLLM correction": args.use_vllm and args.vllm_importance_sampling_correction,
        "importance_sampling_level": args.importance_sampling_level != "token",
        f"the surrogate of {args.loss_type}": args.loss_type in ("cispo", "sapo", "vespo"),
        "top_entropy_quantile": args.top_entropy_quantile < 1,
        "delta": args.delta is not None,
        "off_policy_mask_threshold": args.off_policy_mask_threshold is not None,
    }
    for setting, is_set in lost.items():
        if is_set and name in pipeline.whole_loss_owners:
            pipeline.runs[name].warn(f"it replaces TRL's policy loss, so {setting} has no effect.")


def _check_data(pipeline: Pipeline, name: str) -> None:
    needs, dataset = pipeline.needs[name], pipeline.dataset
    if dataset is None:
        return
    if needs.columns:
        require_columns(f"Plugin {name!r}", needs.columns, next(iter(dataset)))
    for column in needs.columns if pipeline.size else ():
        if not any(Group(0, row, ()).texts(column) for row in dataset):
            raise UsageError(f"Plugin {name!r} reads the column {column!r}, which is empty in every row. Fill it.")
    chooses = any(name in pipeline.hooks.owners(hook) for hook in ("filter_prompts", "select_prompts", "keep_group"))
    if pipeline.size is None and (needs.indexed_data or chooses):
        raise UsageError(
            f"Plugin {name!r} must choose or recognise prompts, which a streamed dataset does not allow. "
            "Load the dataset without streaming."
        )
