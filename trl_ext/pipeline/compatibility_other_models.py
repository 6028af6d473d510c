"""Which other models a run's plugins read, and whether they can all have them. Nothing here loads one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trl_ext.api.plugin import Needs
from trl_ext.api.plugin_models import AuxiliaryModel, Comparison, Frozen, Snapshot
from trl_ext.errors import UsageError, describe_unknown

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
