"""What is wrong with a run, and what to try. docs/diagnose.md gives each finding's rule."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from trl_ext.api.plugin_findings import Finding
from trl_ext.diagnosis import advice, completions, plugins, rewards, stock
from trl_ext.diagnosis import reward_rules as progress
from trl_ext.diagnosis import training_rules as updates
from trl_ext.diagnosis.case import Case
from trl_ext.errors import UsageError
from trl_ext.runs import folder_shapes as shapes
from trl_ext.runs.folder import RUN_FILE, RunFolder
from trl_ext.utils.text import sanitise_text

_RULES = (
    updates.high_learning_rate,
    updates.sampler_mismatch,
    updates.non_finite_gradient,
    updates.huge_kl,
    completions.failing_tools,
    rewards.flattened_groups,
    rewards.swamping_reward,
    progress.traded_accuracy,
    progress.reward_without_accuracy,
    updates.heavy_clipping,
    completions.entropy_explosion,
    progress.falling_reward,
    completions.runaway_length,
    completions.truncation,
    updates.zero_gradient,
    rewards.constant_rewards,
    completions.entropy_collapse,
    rewards.flat_groups,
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
    state = stock.find_trainer_state(path) if path.is_dir() else path if path.is_file() else None
    if state is None:
        raise UsageError(
            f"There is no run in {path}: it has neither {RUN_FILE} nor {stock.TRAINER_STATE_FILE}. Name the output_dir of one run. "
            "TRL's own trainer writes its state with each checkpoint, and on trainer.save_state()."
        )
    return stock.case_from_trainer_state(state), state


def case_from_folder(run: RunFolder) -> Case:
    for name, shape in shapes.OPTIONAL_RUN_SCHEMA.items():
        if name in run.metadata and not shapes.matches_schema(run.metadata[name], shape):
            raise UsageError(f"{run.path / RUN_FILE} is damaged in its {name!r}. Restore the file.")
    return Case.from_run(
        run.metadata, run.series, [summary for summary in run.evals if shapes.is_evaluation_record(summary)]
    )


def collect_findings(case: Case) -> Iterator[tuple[str | None, Finding]]:
    """Yield each finding, and the plugin that it is about. Those of the plugins themselves were saved in training."""
    found = [finding for check in _RULES for finding in check(case)]
    if not any(finding.grave and finding.name in _SYMPTOMS["high-learning-rate"] for finding in found):
        found = [finding for finding in found if finding.name != "high-learning-rate"]
    yield from ((None, finding) for finding in found)
    for saved in case.metadata.get("findings", ()):
        yield saved["plugin"], Finding(**{field.name: saved[field.name] for field in fields(Finding)})
    yield from plugins.idle_plugins(case)
    yield from plugins.costly_plugins(case)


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
        offers = [] if cause else advice._suggest_plugins(case, finding)
        command = "" if cause else advice._build_compare_command(case, str(home), finding, plugin, offers)
        entries.append(asdict(finding) | {"plugin": plugin, "cause": cause, "remedies": offers, "command": command})
    return sorted(entries, key=lambda entry: (not entry["grave"], not entry["cause"]))


def advice_lines(entry: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What follows a finding's evidence, as labels and texts."""
    value = (
        "" if entry["value"] is None else f" Start with {entry['setting']}: {advice._to_inline_yaml(entry['value'])}"
    )
    result = [("try", entry["advice"] + value)]
    for offer in entry["remedies"][:_MAX_SUGGESTIONS]:
        needs = f", if you have {offer['needs']}" if offer["needs"] else ""
        name = f"{offer['name']}: {advice._to_inline_yaml(offer['options'])}" if offer["options"] else offer["name"]
        result.append(("or add", f"{name}{needs}. {offer['shown'] or 'No gain from it has been measured.'}"))
    return [*result, ("test", entry["command"])] if entry["command"] else result


def format_finding(entry: Mapping[str, Any]) -> str:
    heading = f"{entry['name']}{' (grave)' if entry['grave'] else ''}: {entry['evidence']}"
    return sanitise_text("\n".join([heading, *(f"  {label + ':':<8}{text}" for label, text in advice_lines(entry))]))
