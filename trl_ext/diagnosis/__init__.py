"""From a finding to the plugins that treat it, and to the command that tests a fix.

What is wrong with a run, and what to try. docs/diagnose.md gives each finding's rule.
"""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from trl_ext.api.plugin import Finding, Remedy
from trl_ext.diagnosis import reward_rules, training_rules
from trl_ext.diagnosis.case import TRAINER_STATE_FILE, Case, case_from_trainer_state, find_trainer_state
from trl_ext.diagnosis.reward_rules import is_hopeless
from trl_ext.errors import UsageError
from trl_ext.pipeline import hooks
from trl_ext.pipeline.requirements import LEARNS_FROM_SINGLE_ROWS
from trl_ext.runs import folder
from trl_ext.runs.folder import RUN_FILE, RunFolder
from trl_ext.utils.redaction import redact_secrets
from trl_ext.utils.text import sanitise_text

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
    known, found = hooks.installed_plugins(), []
    for name in known.names:
        with suppress(UsageError):  # `trl-ext plugins` reports a broken one
            offered = hooks.load_plugin_class(name, known).remedies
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


_RULES = (
    training_rules.high_learning_rate,
    training_rules.sampler_mismatch,
    training_rules.non_finite_gradient,
    training_rules.huge_kl,
    training_rules.failing_tools,
    reward_rules.flattened_groups,
    reward_rules.swamping_reward,
    reward_rules.traded_accuracy,
    reward_rules.reward_without_accuracy,
    training_rules.heavy_clipping,
    training_rules.entropy_explosion,
    reward_rules.falling_reward,
    training_rules.runaway_length,
    training_rules.truncation,
    training_rules.zero_gradient,
    reward_rules.constant_rewards,
    training_rules.entropy_collapse,
    reward_rules.flat_groups,
)
"""Causes come before their symptoms."""
_DECAY = {"falling-reward", "runaway-length", "truncation", "entropy-collapse", "all-wrong", "flat-groups"}
_RUIN = _DECAY | {"reward-hacking", "heavy-clipping", "entropy-explosion", "zero-gradient"}
_SYMPTOMS = {
    "high-learning-rate": _RUIN | {"non-finite-gradient", "huge-kl"},
    "sampler-mismatch": _RUIN | {"non-finite-gradient", "huge-kl"},
    "non-finite-gradient": _RUIN | {"huge-kl"},
    "huge-kl": _RUIN,
    "failing-tools": {"constant-reward", "all-wrong", "flat-groups"},
    "swamping-reward": _DECAY | {"reward-hacking"},
    "reward-hacking": _DECAY,
    "heavy-clipping": _DECAY | {"entropy-explosion"},
    "entropy-explosion": _DECAY,
    "falling-reward": _DECAY,
    "runaway-length": {"truncation"},
    "truncation": {"zero-gradient", "constant-reward"},
}
"""For a grave finding, the later ones that it would explain."""
_MAX_SUGGESTIONS = 5


def open_run(path: Path) -> tuple[Case, Path]:
    """The run in a run folder, or else in a trainer's state, and where it was found."""
    if (path / RUN_FILE).is_file():
        return case_from_folder(RunFolder(path)), path
    state = find_trainer_state(path) if path.is_dir() else path if path.is_file() else None
    if state is None:
        raise UsageError(
            f"There is no run in {path}: it has neither {RUN_FILE} nor {TRAINER_STATE_FILE}. Name the output_dir of one run. "
            "TRL's own trainer writes its state with each checkpoint, and on trainer.save_state()."
        )
    return case_from_trainer_state(state), state


def case_from_folder(run: RunFolder) -> Case:
    for name, shape in folder.OPTIONAL_RUN_SCHEMA.items():
        if name in run.metadata and not folder.matches_schema(run.metadata[name], shape):
            raise UsageError(f"{run.path / RUN_FILE} is damaged in its {name!r}. Restore the file.")
    return Case.from_run(
        run.metadata, run.series, [summary for summary in run.evals if folder.is_evaluation_record(summary)]
    )


def collect_findings(case: Case) -> Iterator[tuple[str | None, Finding]]:
    """Yield each finding, and the plugin that it is about. Those of the plugins themselves were saved in training."""
    found = [finding for check in _RULES for finding in check(case)]
    if not any(finding.grave and finding.name in _SYMPTOMS["high-learning-rate"] for finding in found):
        found = [finding for finding in found if finding.name != "high-learning-rate"]
    yield from ((None, finding) for finding in found)
    for saved in case.metadata.get("findings", ()):
        yield saved["plugin"], Finding(**{field.name: saved[field.name] for field in fields(Finding)})
    yield from training_rules.idle_plugins(case)
    yield from training_rules.costly_plugins(case)


def diagnose(case: Case, home: Path) -> list[dict[str, Any]]:
    """Return all findings as `diagnose --json` prints them, the grave ones first. `home` is the run's folder.

    A finding that a grave one explains names that as its `cause`. It is not grave itself, and gets no fix of its own.
    """
    entries: list[dict[str, Any]] = []
    for plugin, finding in collect_findings(case):
        causes = (entry["name"] for entry in entries if entry["grave"] and finding.name != entry["name"])
        cause = next((name for name in causes if finding.name in _SYMPTOMS.get(name, ())), None)
        if cause:
            finding = replace(finding, advice=f"Fix {cause} first: this may follow from it.", value=None, grave=False)
        offers = [] if cause else _suggest_plugins(case, finding)
        command = "" if cause else _build_compare_command(case, str(home), finding, plugin, offers)
        entries.append(asdict(finding) | {"plugin": plugin, "cause": cause, "remedies": offers, "command": command})
    return sorted(entries, key=lambda entry: (not entry["grave"], not entry["cause"]))


def advice_lines(entry: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What follows a finding's evidence, as labels and texts."""
    value = "" if entry["value"] is None else f" Start with {entry['setting']}: {_to_inline_yaml(entry['value'])}"
    result = [("try", entry["advice"] + value)]
    for offer in entry["remedies"][:_MAX_SUGGESTIONS]:
        needs = f", if you have {offer['needs']}" if offer["needs"] else ""
        name = f"{offer['name']}: {_to_inline_yaml(offer['options'])}" if offer["options"] else offer["name"]
        result.append(("or add", f"{name}{needs}. {offer['shown'] or 'No gain from it has been measured.'}"))
    return [*result, ("test", entry["command"])] if entry["command"] else result


def format_finding(entry: Mapping[str, Any]) -> str:
    heading = f"{entry['name']}{' (grave)' if entry['grave'] else ''}: {entry['evidence']}"
    return sanitise_text("\n".join([heading, *(f"  {label + ':':<8}{text}" for label, text in advice_lines(entry))]))
