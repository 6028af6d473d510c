"""From a finding to the plugins that treat it, and to the command that tests a fix."""

import math
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import yaml

from trl_ext.api.plugin_findings import Finding, Remedy
from trl_ext.diagnosis.case import Case
from trl_ext.diagnosis.rewards import is_hopeless
from trl_ext.errors import UsageError
from trl_ext.pipeline import hooks_discovery as discovery
from trl_ext.pipeline.requirements import LEARNS_FROM_SINGLE_ROWS
from trl_ext.utils.redaction import redact_secrets

_ZERO_VARIANCE_FINDINGS = ("all-wrong", "all-right", "flat-groups")


def _suggest_plugins(case: Case, finding: Finding) -> list[dict[str, Any]]:
    """List the installed plugins for a finding that the run lacks.

    Those with a measured gain come first, and then those for which the run has all that they need.
    """
    # Where no group has unequal rewards, only a plugin that brings something from outside can help.
    must_bring = finding.name in _ZERO_VARIANCE_FINDINGS and is_hopeless(case)
    columns, offers = set(case.metadata.get("columns", ())), []
    for name, remedy in _installed_remedies():
        if (
            remedy.finding != finding.name
            or name in case.metadata.get("plugins", ())
            or (must_bring and not remedy.needs)
        ):
            continue
        needs = "" if remedy.columns and columns.issuperset(remedy.columns) else remedy.needs
        offers.append({"name": name, "options": dict(remedy.options or {}), "needs": needs, "shown": remedy.shown})
    return sorted(offers, key=lambda offer: (not offer["shown"], bool(offer["needs"])))


@cache
def _installed_remedies() -> list[tuple[str, Remedy]]:
    known, found = discovery.installed_plugins(), []
    for name in known.names:
        with suppress(UsageError):  # `trl-ext plugins` reports a broken one
            offered = discovery.load_plugin_class(name, known).remedies
            found += [(name, remedy) for remedy in offered if isinstance(remedy, Remedy)]
    return found


def _build_compare_command(
    case: Case, recipe: str, finding: Finding, plugin: str | None, offers: Sequence[Mapping[str, Any]]
) -> str:
    """Return a command that compares the run with its fixes, or "" if none would run as it is printed.

    `plugin` is the one that the finding is about, if any.
    """
    if not case.evals or case.metadata.get("from_python"):  # a comparison needs held-out prompts and a recipe
        return ""
    entries = _plugin_entries(case)
    sets = []
    if plugin is not None and finding.setting in case.metadata["plugins"].get(plugin, ()) and finding.value is not None:
        name, options = entries[plugin]
        sets.append(_format_plugin_set(entries | {plugin: (name, options | {finding.setting: finding.value})}))
    elif finding.value is not None:
        sets.append(f"{finding.setting}={_to_inline_yaml(finding.value)}")
    elif plugin is not None and not _is_indispensable(case, plugin):
        sets.append(_format_plugin_set({name: entry for name, entry in entries.items() if name != plugin}))
    for offer in [offer for offer in offers if not offer["needs"]][:2]:
        sets.append(_format_plugin_set(entries | {offer["name"]: (offer["name"], offer["options"])}))
    return shlex.join(["trl-ext", "compare", recipe, "--against", *sets]) if sets else ""


def _is_indispensable(case: Case, plugin: str) -> bool:
    """Whether a run without the plugin would be refused, since its groups have one rollout each."""
    return case.settings.get("num_generations") == 1 and LEARNS_FROM_SINGLE_ROWS in case.metadata.get("traits", {}).get(
        plugin, ()
    )


def _plugin_entries(case: Case) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each plugin of the run, as its recipe names it, with the options that were given."""
    listed = redact_secrets(case.metadata.get("recipe", {}).get("plugins") or [])  # an older folder may hold keys
    given = [next(iter(entry.items())) if isinstance(entry, Mapping) else (entry, None) for entry in listed]
    return {
        name: (spelt, dict(options or {}))
        for name, (spelt, options) in zip(case.metadata.get("plugins", ()), given, strict=False)
    }


def _format_plugin_set(entries: Mapping[str, tuple[str, dict[str, Any]]]) -> str:
    listed = [
        f"{_to_inline_yaml(name)}: {_to_inline_yaml(options)}" if options else _to_inline_yaml(name)
        for name, options in entries.values()
    ]
    return ",".join(listed) or "none"


def _to_inline_yaml(value: Any) -> str:
    """As YAML on one line."""
    return str(yaml.safe_dump([value], default_flow_style=True, width=math.inf, sort_keys=False)).strip()[1:-1]
