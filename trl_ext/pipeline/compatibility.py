"""Checks that a run's plugins work with one another, with its settings and with its data.

The `check_` functions raise `UsageError`. `ModelTable` does the same for the plugins' auxiliary models. Nothing here
loads any weights.
"""

import math
from collections.abc import Iterable, Mapping, Sized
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
"""The `ModelTable` key of `Frozen()`, the initial policy, which is TRL's reference model."""


_ADVANTAGE_HOOKS = ("estimate_advantages", "shape_advantages")


def check_dataset_size(dataset: Any, args: Any) -> None:
    """Refuse a training set that is smaller than one batch, on which TRL would silently take no steps.

    For a streamed dataset, this reads one batch. If `args` is None, only an empty training set is refused.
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


def check_plugins(registry: PluginRegistry, args: Any, dataset: Any) -> None:
    """Enforce the `Needs` of every plugin, and warn about combinations that work badly."""
    for name in registry.plugins:
        _drop_unused_hooks(registry, name)
    _check_exclusive_roles(registry)
    for name in registry.plugins:
        _check_spelling(registry, name)
        _check_conflicts(registry, name)
        _check_objective_is_reachable(registry, name)
    for name in registry.plugins:
        _check_order(registry, name)
    for name in registry.plugins:
        _check_settings(registry, name, args)
        if dataset is not None:
            _check_data(registry, name, dataset)
    for name in registry.plugins:
        _warn_of_cautions(registry, name)
        if name in registry.whole_loss_plugins:
            _warn_of_ignored_settings(registry, name, args)


def check_extra_steps(registry: PluginRegistry, args: Any) -> None:
    """Refuse extra optimiser steps if they would interrupt an ordinary step, or would get the wrong loss."""
    for name, needs in registry.needs.items():
        if not needs.further_steps:
            continue
        if args.steps_per_generation % args.gradient_accumulation_steps:
            raise UsageError(
                f"Plugin {name!r} takes extra optimiser steps between batches, but here an optimiser step spans two "
                "batches. Make steps_per_generation a multiple of gradient_accumulation_steps."
            )
        for other in registry.whole_loss_plugins:
            # An objective may rely on what its plugin computed from the ordinary batch in these hooks.
            if other != name and any(other in registry.plugins_with(hook) for hook in _ADVANTAGE_HOOKS):
                raise UsageError(
                    f"Plugins {name!r} and {other!r} clash: the loss of {other!r} is prepared on the ordinary batch, "
                    "and does not fit the rollouts of an extra optimiser step. Remove one."
                )


def check_draws(registry: PluginRegistry, args: Any, agent: AgentSetup, generate_ahead: bool) -> None:
    """Refuse a plugin that takes over the sampling of groups, if the run's way of sampling does not allow that."""
    for name, needs in registry.needs.items():
        if needs.stops_draws and (args.use_vllm or args.use_transformers_continuous_batching or any(agent)):
            raise UsageError(
                f"Plugin {name!r} stops a draw early, which only trl-ext's own sampler can do. It does not work with "
                "vLLM, continuous batching, tools, an environment or a rollout_func. Remove one or the other."
            )
        if needs.stops_draws and (others := registry.plugins_with("shape_requests")):
            raise UsageError(
                f"Plugins {name!r} and {others[0]!r} clash: an unfinished rollout cannot go on with the request that "
                f"{others[0]!r} gave it. Remove one."
            )
        if generate_ahead and name in registry.plugins_with("draw_groups"):
            raise UsageError(f"Plugin {name!r} samples its own groups, so generate_ahead cannot. Remove one.")


def check_agent(registry: PluginRegistry, agent: AgentSetup, has_dataset: bool) -> None:
    """Refuse the plugins that cannot work with the run's tools, environment or `rollout_func`."""
    if agent.always_episodes:
        refuse_single_turn_plugins(registry, "tools or environments")
    if agent.rollout_func and (plugins := registry.plugins_with("shape_requests")):
        raise UsageError(f"Plugins ({', '.join(plugins)}) do not work with a rollout_func. Remove one or the other.")
    for name in registry.plugins:
        if agent.environment and not has_dataset and _needs_indexed_dataset(registry, name):
            raise UsageError(
                f"Plugin {name!r} must choose or recognise tasks, and without a train_dataset each reset makes a new "
                "one. Give a dataset with a row for each task, such as a seed for the environment's reset."
            )


def why_not_on_episodes(registry: PluginRegistry, name: str) -> str | None:
    """Return why the plugin cannot run on multi-turn episodes, or None if it can."""
    for entry, reason in NOT_ON_EPISODES.items():
        if entry in registry.needs[name].traits or (entry in HOOKS and name in registry.plugins_with(entry)):
            return reason
    return None


def refuse_single_turn_plugins(registry: PluginRegistry, source: str) -> None:
    """Refuse any plugin that cannot run on episodes. `source` says where they come from, for the message."""
    for name in registry.plugins:
        if reason := why_not_on_episodes(registry, name):
            raise UsageError(f"Plugin {name!r} does not work with {source}: {reason}. Remove one or the other.")


def _needs_indexed_dataset(registry: PluginRegistry, name: str) -> bool:
    """Return whether the plugin chooses prompts or remembers them by id, which requires an indexed dataset."""
    hooks, needs = ("draw_groups", "filter_prompts", "select_prompts", "keep_group"), registry.needs[name]
    return any(name in registry.plugins_with(hook) for hook in hooks) or needs.indexed_data or needs.stops_draws


def _matching_plugins(registry: PluginRegistry, name: str, entries: Iterable[str]) -> list[str]:
    """Return the plugins, other than `name`, that have any of these traits, hooks or names, in order."""
    wanted = set(entries)
    matches = []
    for other, needs in registry.needs.items():
        hooks = [hook for hook in HOOKS if other in registry.plugins_with(hook)]
        if other != name and not wanted.isdisjoint([other, *hooks, *needs.traits]):
            matches.append(other)
    return matches


def _drop_unused_hooks(registry: PluginRegistry, name: str) -> None:
    """Apply `Needs.unused_beside`. Call it first, because the other rules depend on which hooks each plugin has."""
    for entry, hook in (registry.needs[name].unused_beside or {}).items():
        if hook not in HOOKS:
            raise UsageError(f"Plugin {name!r}, in its Needs: {describe_unknown('hook', hook, HOOKS)}")
        if name in registry.plugins_with(hook) and _matching_plugins(registry, name, [entry]):
            registry.hooks.drop(name, hook)


def _check_exclusive_roles(registry: PluginRegistry) -> None:
    """Refuse two plugins in a role that only one can have."""
    claims = {
        "implement select_prompts": registry.plugins_with("select_prompts"),
        "implement draw_groups": registry.plugins_with("draw_groups"),
        "implement estimate_advantages": registry.plugins_with("estimate_advantages"),
        "replace the whole loss": registry.whole_loss_plugins,
    }
    for action, names in claims.items():
        if len(names) > 1:
            raise UsageError(f"Plugins {names[0]!r} and {names[1]!r} clash: only one plugin can {action}. Remove one.")


def _check_objective_is_reachable(registry: PluginRegistry, name: str) -> None:
    """Refuse a plugin whose `objective` could never be assigned to a rollout."""
    needs = registry.needs[name]
    edits_rollouts = any(
        name in registry.plugins_with(hook) for hook in ("edit_groups", "shape_rewards", "shape_advantages")
    )
    if name in registry.plugins_with("objective") and not (needs.all_rows or needs.further_steps or edits_rollouts):
        raise UsageError(
            f"Plugin {name!r} has an objective, but no rollout would be trained with it. Return Needs(all_rows=True) "
            "from its setup, or set `objective=run.name` on some rollouts in its edit_groups or shape_advantages."
        )


def _check_spelling(registry: PluginRegistry, name: str) -> None:
    """Refuse unknown traits and hooks in the plugin's `Needs`.

    An entry with a space is a trait, and one with an underscore is a hook. Any other entry is a plugin's name, which
    need not be installed.
    """
    needs = registry.needs[name]
    for trait in needs.traits:
        if trait not in TRAITS:
            raise UsageError(f"Plugin {name!r}, in its Needs: {describe_unknown('trait', trait, TRAITS)}")
    for entry in (*needs.conflicts, *needs.before, *needs.after, *(needs.cautions or ()), *(needs.unused_beside or ())):
        if entry in registry.plugins:
            continue
        if " " in entry and entry not in TRAITS:
            raise UsageError(f"Plugin {name!r}, in its Needs: {describe_unknown('trait', entry, TRAITS)}")
        if "_" in entry and entry not in HOOKS:
            raise UsageError(f"Plugin {name!r}, in its Needs: {describe_unknown('hook', entry, HOOKS)}")


def _check_conflicts(registry: PluginRegistry, name: str) -> None:
    """Enforce the plugin's `Needs.conflicts`."""
    conflicts = registry.needs[name].conflicts
    for entry in conflicts:
        others = _matching_plugins(registry, name, [entry])
        if not others:
            continue
        reason = "one would undo the other's work. Remove one."
        if isinstance(conflicts, Mapping):
            reason = conflicts[entry].replace("{other}", repr(others[0]))
        raise UsageError(f"Plugins {name!r} and {others[0]!r} clash: {reason}")


def _check_order(registry: PluginRegistry, name: str) -> None:
    """Refuse the run if `Needs.before` or `Needs.after` requires a later plugin to be listed before this one."""

    def must_precede(first: str, second: str) -> bool:
        asked_by_first = second in _matching_plugins(registry, first, registry.needs[first].before)
        return asked_by_first or first in _matching_plugins(registry, second, registry.needs[second].after)

    order = list(registry.plugins)
    for later in order[order.index(name) + 1 :]:
        if not must_precede(later, name):
            continue
        if must_precede(name, later):
            raise UsageError(f"Plugins {name!r} and {later!r} clash: each must come before the other. Remove one.")
        raise UsageError(f"Plugin {later!r} must act before {name!r}, or some work is lost. List {later!r} first.")


def _warn_of_cautions(registry: PluginRegistry, name: str) -> None:
    """Give the warnings in `Needs.cautions`, and warn if groups that the plugin could learn from are dropped."""
    cautions = registry.needs[name].cautions or {}
    for entry, warning in cautions.items():
        for other in _matching_plugins(registry, name, [entry]):
            registry.runs[name].warn(warning.replace("{other}", other))
    if LEARNS_WITHOUT_REWARDS in registry.needs[name].traits:
        for other in _matching_plugins(registry, name, ["drops flat groups"]):
            if other not in _matching_plugins(registry, name, cautions):
                registry.runs[name].warn(
                    f"it learns from groups whose rewards are all equal too, and {other} drops them."
                )


def _check_settings(registry: PluginRegistry, name: str, args: Any) -> None:
    """Refuse TRL settings that the plugin cannot work with."""
    needs = registry.needs[name]
    reads_total = needs.total_reward or name in registry.plugins_with("estimate_advantages")
    if reads_total and args.multi_objective_aggregation == "normalize_then_sum":
        raise UsageError(
            f"Plugin {name!r} works on the total reward, which normalize_then_sum ignores. "
            "Set multi_objective_aggregation to sum_then_normalize."
        )
    prompts = prompts_per_batch(args)
    steps = args.steps_per_generation // math.gcd(args.steps_per_generation, args.gradient_accumulation_steps)
    if needs.whole_groups and steps > prompts:
        raise UsageError(
            f"Plugin {name!r} needs whole groups in each optimiser step, but a batch of {prompts} prompts is "
            f"spread over {steps} steps. Raise gradient_accumulation_steps."
        )


def _warn_of_ignored_settings(registry: PluginRegistry, name: str, args: Any) -> None:
    """Warn about settings that affect only TRL's policy loss, which this plugin replaces."""
    ignored = {
        "importance_sampling_level": args.importance_sampling_level != "token",
        f"the surrogate of {args.loss_type}": args.loss_type in ("cispo", "sapo", "vespo"),
        "top_entropy_quantile": args.top_entropy_quantile < 1,
        "delta": args.delta is not None,
        "off_policy_mask_threshold": args.off_policy_mask_threshold is not None,
    }
    for setting, is_set in ignored.items():
        if is_set:
            registry.runs[name].warn(f"it replaces TRL's policy loss, so {setting} has no effect.")


def _check_data(registry: PluginRegistry, name: str, dataset: Any) -> None:
    """Refuse a dataset that lacks the plugin's columns, or is streamed when the plugin needs an index."""
    needs = registry.needs[name]
    if needs.columns:
        require_columns(f"Plugin {name!r}", needs.columns, next(iter(dataset)))
    if isinstance(dataset, Sized):
        _check_columns_are_filled(name, needs.columns, dataset)
        return
    if _needs_indexed_dataset(registry, name):
        raise UsageError(
            f"Plugin {name!r} must choose or recognise prompts, which a streamed dataset does not allow. "
            "Load the dataset without streaming."
        )


def _check_columns_are_filled(name: str, columns: Iterable[str], dataset: Any) -> None:
    """Refuse a required column that is empty in every row."""
    for column in columns:
        if not any(Group(0, row, ()).texts(column) for row in dataset):
            raise UsageError(f"Plugin {name!r} reads the column {column!r}, which is empty in every row. Fill it.")


# Auxiliary models


class ComparisonRequest(NamedTuple):
    """The run's only `Needs.comparison`, with the plugin that set it and the key of its auxiliary model."""

    plugin: str
    key: str
    comparison: Comparison


class ModelTable:
    """Gives each auxiliary model in the plugins' `Needs` a run-wide key, and checks that they can all be provided.

    Plugins that name the same frozen model share one key. Each snapshot and moving average belongs to one plugin.
    """

    def __init__(self, needs: Mapping[str, Needs], args: Any) -> None:
        self._needs = needs
        self.models: dict[str, AuxiliaryModel] = {}
        references = []
        for plugin, plugin_needs in needs.items():
            for name, model in (plugin_needs.models or {}).items():
                self.models[self.key(plugin, name)] = model
                is_reference = isinstance(model, Snapshot) and model.reference
                if is_reference:
                    references.append((plugin, self.key(plugin, name)))
                if args.sync_ref_model and (is_reference or model == Frozen()):
                    raise UsageError(
                        f"Plugin {plugin!r} controls when the reference model is updated. Switch sync_ref_model off."
                    )
        _refuse_several([plugin for plugin, _ in references], "replace the reference model")
        self.reference_key = references[0][1] if references else None
        """The key of the snapshot that replaces the reference model, or None."""
        self.comparison_request = self._find_comparison()
        if self.comparison_request and (args.entropy_coef or args.use_adaptive_entropy):
            raise UsageError(
                f"Plugin {self.comparison_request.plugin!r} compares the policy with another model, in a forward pass "
                "that gives the entropy no gradient, so the entropy bonus would be lost. Set entropy_coef to 0, and "
                "switch use_adaptive_entropy off."
            )

    def key(self, plugin: str, name: str) -> str:
        """Return the key of the model that `plugin` calls `name`. Checkpoints store copies under these keys."""
        models = self._needs[plugin].models or {}
        if name not in models:
            raise UsageError(describe_unknown("model in Needs.models", name, models))
        model = models[name]
        if isinstance(model, Frozen):
            return INITIAL_POLICY if model.source is None else f"frozen at {model.source}"
        return f"{plugin}.{name}"

    def owner(self, key: str) -> str:
        """Return the first plugin that uses the model."""
        asked = ((plugin, name) for plugin, needs in self._needs.items() for name in needs.models or ())
        return next(plugin for plugin, name in asked if self.key(plugin, name) == key)

    def _find_comparison(self) -> ComparisonRequest | None:
        """Return the comparison that a plugin requested, if any. Only one plugin may request one."""
        asked = {plugin: needs.comparison for plugin, needs in self._needs.items() if needs.comparison}
        _refuse_several(list(asked), "compare the policy with another model in its loss")
        for plugin, comparison in asked.items():
            key = self.key(plugin, comparison.model)
            self._require_local(plugin, key)
            return ComparisonRequest(plugin, key, comparison)
        return None

    def _require_local(self, plugin: str, key: str) -> None:
        """Refuse a model on a server, which cannot return full distributions."""
        model = self.models[key]
        if isinstance(model, Frozen) and model.is_served:
            raise UsageError(
                f"Plugin {plugin!r} needs whole distributions, and a server gives only the log-probs of given tokens. "
                f"Name the model's folder or hub id instead of {model.source}."
            )


def _refuse_several(plugins: list[str], action: str) -> None:
    """Refuse the run if more than one plugin does `action`, which completes "only one plugin can"."""
    if len(plugins) > 1:
        raise UsageError(f"Plugins {plugins[0]!r} and {plugins[1]!r} clash: only one plugin can {action}. Remove one.")
