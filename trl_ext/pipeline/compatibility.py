"""Which other models a run's plugins read, and whether they can all have them. Nothing here loads one.

Refuses plugins that cannot work with one another, with the settings, or with the data.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import islice
from typing import Any, NamedTuple

from trl_ext.api.episodes import AgentSetup
from trl_ext.api.plugin import NOT_ON_EPISODES, TRAITS, AuxiliaryModel, Comparison, Frozen, Needs, Snapshot
from trl_ext.api.types import Group
from trl_ext.errors import UsageError, describe_unknown, require_columns
from trl_ext.pipeline.hooks import HOOKS, PluginRegistry
from trl_ext.pipeline.prompt_sampler import prompts_per_batch
from trl_ext.pipeline.requirements import LEARNS_WITHOUT_REWARDS

INITIAL_POLICY = "frozen: the initial policy"
"""The key of `Frozen()`, which is TRL's reference model."""


class ComparisonRequest(NamedTuple):
    """The run's one `Needs.comparison`."""

    plugin: str
    key: str
    comparison: Comparison


class ModelTable:
    """The run's other models, by key. Plugins share a frozen one, but each has its own copies of the policy."""

    def __init__(self, needs: Mapping[str, Needs], args: Any) -> None:
        self._needs = needs
        self.models: dict[str, AuxiliaryModel] = {}
        references = []
        for plugin, of_plugin in needs.items():
            for name, model in (of_plugin.models or {}).items():
                self.models[self.key(plugin, name)] = model
                is_reference = isinstance(model, Snapshot) and model.reference
                if is_reference:
                    references.append((plugin, self.key(plugin, name)))
                if args.sync_ref_model and (is_reference or model == Frozen()):
                    raise UsageError(
                        f"Plugin {plugin!r} decides when the reference model moves. Switch sync_ref_model off."
                    )
        _refuse_several([plugin for plugin, _ in references], "move the reference model")
        self.reference_key = references[0][1] if references else None
        """The key of the snapshot that takes the reference model's place, if one does."""
        self.comparison_request = self._find_comparison()
        if self.comparison_request and (args.entropy_coef or args.use_adaptive_entropy):
            raise UsageError(
                f"Plugin {self.comparison_request.plugin!r} compares the policy with another model, in a pass whose entropy has "
                "no gradient, so the entropy bonus would be lost. Set entropy_coef to 0, and use_adaptive_entropy off."
            )

    def key(self, plugin: str, name: str) -> str:
        models = self._needs[plugin].models or {}
        if name not in models:
            raise UsageError(describe_unknown("model in Needs.models", name, models))
        model = models[name]
        if isinstance(model, Frozen):
            return INITIAL_POLICY if model.source is None else f"frozen at {model.source}"
        return f"{plugin}.{name}"

    def owner(self, key: str) -> str:
        """The first plugin that reads the model."""
        asked = ((plugin, name) for plugin, needs in self._needs.items() for name in needs.models or ())
        return next(plugin for plugin, name in asked if self.key(plugin, name) == key)

    def _find_comparison(self) -> ComparisonRequest | None:
        asked = {plugin: needs.comparison for plugin, needs in self._needs.items() if needs.comparison}
        _refuse_several(list(asked), "compare the policy with another model in its loss")
        for plugin, comparison in asked.items():
            key = self.key(plugin, comparison.model)
            self._require_local(plugin, key)
            return ComparisonRequest(plugin, key, comparison)
        return None

    def _require_local(self, plugin: str, key: str) -> None:
        model = self.models[key]
        if isinstance(model, Frozen) and model.is_served:
            raise UsageError(
                f"Plugin {plugin!r} needs whole distributions, and a server gives only the log-probs of given tokens. "
                f"Name the model's folder or hub id in the place of {model.source}."
            )


def _refuse_several(plugins: list[str], what: str) -> None:
    if len(plugins) > 1:
        raise UsageError(f"Plugins {plugins[0]!r} and {plugins[1]!r} clash: only one plugin can {what}. Remove one.")


Warn = Callable[[str, str], None]
"""Gives a warning in the name of a plugin."""


def check_dataset_size(dataset: Any, args: Any) -> None:
    """Refuse a training set that is too small for one batch: stock TRL would train for no steps, and say nothing.

    Of a stream, one batch is read. `args` may be None.
    """
    prompts = 1 if args is None else prompts_per_batch(args)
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


def check_plugins(roster: PluginRegistry, args: Any, dataset: Any, warn: Warn) -> None:
    """Hold every plugin to what it and the others said in `setup`."""
    for name in roster.plugins:
        _drop_unused_hooks(roster, name)
    _check_sole_owners(roster)
    for name in roster.plugins:
        _check_spelling(roster, name)
        _check_conflicts(roster, name)
        _check_objective_is_reachable(roster, name)
    for name in roster.plugins:
        _check_order(roster, name)
    for name in roster.plugins:
        _check_settings(roster, name, args)
        if dataset is not None:
            _check_data(roster, name, dataset)
    for name in roster.plugins:
        _give_cautions(roster, name, warn)
        if name in roster.whole_loss_plugins:
            _warn_of_lost_settings(roster, name, args, warn)


def check_agent(roster: PluginRegistry, agent: AgentSetup, has_dataset: bool) -> None:
    """Refuse the plugins that cannot work with the run's tools, environment or `rollout_func`."""
    if agent.always_episodes:
        refuse_single_turn_plugins(roster, "tools or environments")
    if agent.rollout_func and (shapers := roster.plugins_with("shape_requests")):
        raise UsageError(f"Plugins ({', '.join(shapers)}) do not work with a rollout_func. Remove one or the other.")
    for name in roster.plugins:
        if agent.environment and not has_dataset and _knows_prompts(roster, name):
            raise UsageError(
                f"Plugin {name!r} must choose or recognise tasks, and without a train_dataset each reset makes a new "
                "one. Give a dataset with a row for each task, such as a seed for the environment's reset."
            )


def why_not_on_episodes(roster: PluginRegistry, name: str) -> str | None:
    for entry, reason in NOT_ON_EPISODES.items():
        if entry in roster.needs[name].traits or (entry in HOOKS and name in roster.plugins_with(entry)):
            return reason
    return None


def refuse_single_turn_plugins(roster: PluginRegistry, source: str) -> None:
    for name in roster.plugins:
        if reason := why_not_on_episodes(roster, name):
            raise UsageError(f"Plugin {name!r} does not work with {source}: {reason}. Remove one or the other.")


def _knows_prompts(roster: PluginRegistry, name: str) -> bool:
    chooses = any(name in roster.plugins_with(hook) for hook in ("filter_prompts", "select_prompts", "keep_group"))
    return chooses or roster.needs[name].indexed_data


def _meant(roster: PluginRegistry, name: str, entries: Iterable[str]) -> list[str]:
    """The run's other plugins that these traits, hooks and names stand for, in recipe order."""
    wanted = set(entries)
    meant = []
    for other, needs in roster.needs.items():
        hooks = [hook for hook in HOOKS if other in roster.plugins_with(hook)]
        if other != name and not wanted.isdisjoint([other, *hooks, *needs.traits]):
            meant.append(other)
    return meant


def _drop_unused_hooks(roster: PluginRegistry, name: str) -> None:
    """Apply `Needs.unused_beside`. That comes first, since the other rules ask which plugins have which hooks."""
    for entry, hook in (roster.needs[name].unused_beside or {}).items():
        if hook not in HOOKS:
            raise UsageError(f"Plugin {name!r}, in its Needs: {describe_unknown('hook', hook, HOOKS)}")
        if name in roster.plugins_with(hook) and _meant(roster, name, [entry]):
            roster.hooks.drop(name, hook)


def _check_sole_owners(roster: PluginRegistry) -> None:
    claims = {
        "own select_prompts": roster.plugins_with("select_prompts"),
        "own estimate_advantages": roster.plugins_with("estimate_advantages"),
        "replace the whole loss": roster.whole_loss_plugins,
    }
    for what, names in claims.items():
        if len(names) > 1:
            raise UsageError(f"Plugins {names[0]!r} and {names[1]!r} clash: only one plugin can {what}. Remove one.")


def _check_objective_is_reachable(roster: PluginRegistry, name: str) -> None:
    needs = roster.needs[name]
    edits_rows = any(name in roster.plugins_with(hook) for hook in ("edit_groups", "shape_rewards", "shape_advantages"))
    if name in roster.plugins_with("objective") and not (needs.all_rows or needs.further_steps or edits_rows):
        raise UsageError(
            f"Plugin {name!r} has an objective, but no row would be trained with it. Return Needs(all_rows=True) from "
            "its setup, or set `objective=run.name` on some rows in its edit_groups or shape_advantages."
        )


def _check_spelling(roster: PluginRegistry, name: str) -> None:
    """Check the spelling of the traits and hooks that a plugin names in its `Needs`.

    Traits have spaces, hooks have underscores, and plugins' names have hyphens.
    """
    needs = roster.needs[name]
    for trait in needs.traits:
        if trait not in TRAITS:
            raise UsageError(f"Plugin {name!r}, in its Needs: {describe_unknown('trait', trait, TRAITS)}")
    for entry in (*needs.conflicts, *needs.before, *needs.after, *(needs.cautions or ()), *(needs.unused_beside or ())):
        if entry in roster.plugins:
            continue
        if " " in entry and entry not in TRAITS:
            raise UsageError(f"Plugin {name!r}, in its Needs: {describe_unknown('trait', entry, TRAITS)}")
        if "_" in entry and entry not in HOOKS:
            raise UsageError(f"Plugin {name!r}, in its Needs: {describe_unknown('hook', entry, HOOKS)}")


def _check_conflicts(roster: PluginRegistry, name: str) -> None:
    conflicts = roster.needs[name].conflicts
    for entry in conflicts:
        others = _meant(roster, name, [entry])
        if not others:
            continue
        reason = "one would undo the other's work. Remove one."
        if isinstance(conflicts, Mapping):
            reason = conflicts[entry].replace("{other}", repr(others[0]))
        raise UsageError(f"Plugins {name!r} and {others[0]!r} clash: {reason}")


def _check_order(roster: PluginRegistry, name: str) -> None:
    def must_precede(first: str, second: str) -> bool:
        asked_by_first = second in _meant(roster, first, roster.needs[first].before)
        return asked_by_first or first in _meant(roster, second, roster.needs[second].after)

    order = list(roster.plugins)
    for later in order[order.index(name) + 1 :]:
        if not must_precede(later, name):
            continue
        if must_precede(name, later):
            raise UsageError(f"Plugins {name!r} and {later!r} clash: each must come before the other. Remove one.")
        raise UsageError(f"Plugin {later!r} must act before {name!r}, or some work is lost. List {later!r} first.")


def _give_cautions(roster: PluginRegistry, name: str, warn: Warn) -> None:
    cautions = roster.needs[name].cautions or {}
    for entry, warning in cautions.items():
        for other in _meant(roster, name, [entry]):
            warn(name, warning.replace("{other}", other))
    if LEARNS_WITHOUT_REWARDS in roster.needs[name].traits:
        for other in _meant(roster, name, ["drops flat groups"]):
            if other not in _meant(roster, name, cautions):
                warn(name, f"it learns from groups whose rewards are all equal too, and {other} drops them.")


def _check_settings(roster: PluginRegistry, name: str, args: Any) -> None:
    needs = roster.needs[name]
    reads_total = needs.total_reward or name in roster.plugins_with("estimate_advantages")
    if reads_total and args.multi_objective_aggregation == "normalize_then_sum":
        raise UsageError(
            f"Plugin {name!r} works on the total reward, which normalize_then_sum ignores. "
            "Set multi_objective_aggregation to sum_then_normalize."
        )
    prompts = prompts_per_batch(args)
    steps = args.steps_per_generation // math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
    if needs.whole_groups and steps > prompts:
        raise UsageError(
            f"Plugin {name!r} needs whole groups in each optimiser step, but a batch of {prompts} is "
            f"spread over {steps}. Raise gradient_accumulation_steps."
        )


def _warn_of_lost_settings(roster: PluginRegistry, name: str, args: Any, warn: Warn) -> None:
    """Warn of the settings that act within TRL's policy loss, which this plugin replaces."""
    corrects_itself = "corrects for the sampler" in roster.needs[name].traits
    lost = {
        "the vLLM correction": args.use_vllm and args.vllm_importance_sampling_correction and not corrects_itself,
        "importance_sampling_level": args.importance_sampling_level != "token",
        f"the surrogate of {args.loss_type}": args.loss_type in ("cispo", "sapo", "vespo"),
        "top_entropy_quantile": args.top_entropy_quantile < 1,
        "delta": args.delta is not None,
        "off_policy_mask_threshold": args.off_policy_mask_threshold is not None,
    }
    for setting, is_set in lost.items():
        if is_set:
            warn(name, f"it replaces TRL's policy loss, so {setting} has no effect.")


def _check_data(roster: PluginRegistry, name: str, dataset: Any) -> None:
    needs = roster.needs[name]
    if needs.columns:
        require_columns(f"Plugin {name!r}", needs.columns, next(iter(dataset)))
    if isinstance(dataset, Sized):
        _check_columns_are_filled(name, needs.columns, dataset)
        return
    if _knows_prompts(roster, name):
        raise UsageError(
            f"Plugin {name!r} must choose or recognise prompts, which a streamed dataset does not allow. "
            "Load the dataset without streaming."
        )


def _check_columns_are_filled(name: str, columns: Iterable[str], dataset: Any) -> None:
    for column in columns:
        if not any(Group(0, row, ()).texts(column) for row in dataset):
            raise UsageError(f"Plugin {name!r} reads the column {column!r}, which is empty in every row. Fill it.")
