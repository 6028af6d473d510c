"""What is wrong with a run, and what to try. docs/diagnose.md gives each finding's rule."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from trl_ext.analysis import shapes
from trl_ext.analysis.folder import RUN, RunFolder
from trl_ext.diagnosis import advice, completions, plugins, rewards, stock, updates
from trl_ext.diagnosis.case import Case
from trl_ext.errors import UsageError
from trl_ext.findings import Finding
from trl_ext.terminal import printable

_CHECKS = (
    completions.truncation,
    completions.failing_tools,
    rewards.constant_rewards,
    rewards.swamping_reward,
    updates.sampler_mismatch,
    updates.heavy_clipping,
    completions.entropy_explosion,
    completions.entropy_collapse,
    completions.runaway_length,
    rewards.falling_reward,
    rewards.reward_without_accuracy,
    rewards.flat_groups,
)
"""Causes come before their effects."""
_MOST_OFFERS = 5


def open_run(path: Path) -> tuple[Case, Path]:
    """The run in a run folder, or else in a trainer's state, and where it was found."""
    if (path / RUN).is_file():
        return of_folder(RunFolder(path)), path
    state = stock.find(path) if path.is_dir() else path if path.is_file() else None
    if state is None:
        raise UsageError(
            f"There is no run in {path}: it has neither {RUN} nor {stock.STATE}. Name the output_dir of one run. "
            "TRL's own trainer writes its state with each checkpoint, and on trainer.save_state()."
        )
    return stock.read(state), state


def of_folder(run: RunFolder) -> Case:
    for name, shape in shapes.RUN_DETAILS.items():
        if name in run.about and not shapes.fits(run.about[name], shape):
            raise UsageError(f"{run.path / RUN} is damaged in its {name!r}. Restore the file.")
    return Case.of_run(run.about, run.series, [summary for summary in run.evals if shapes.is_evaluation(summary)])


def find(case: Case) -> Iterator[tuple[str | None, Finding]]:
    """Each finding, and the plugin that it is about. Those of the plugins themselves were saved in training."""
    for check in _CHECKS:
        yield from ((None, finding) for finding in check(case))
    for saved in case.about.get("findings", ()):
        yield saved["plugin"], Finding(**{field.name: saved[field.name] for field in fields(Finding)})
    yield from plugins.idle_plugins(case)
    yield from plugins.costly_plugins(case)


def explain(case: Case, home: Path, plugin: str | None, finding: Finding) -> dict[str, Any]:
    """A finding with its cures, as `diagnose --json` prints it. `home` is the run's folder."""
    recipe = str(home) if case.about and not case.about.get("from_python") else advice.NO_RECIPE
    offers = advice.remedies(case, finding)
    command = advice.command(case, recipe, finding, plugin, offers)
    return asdict(finding) | {"plugin": plugin, "remedies": offers, "command": command}


def diagnose(case: Case, home: Path) -> list[dict[str, Any]]:
    """All findings, the grave ones first."""
    return sorted((explain(case, home, *found) for found in find(case)), key=lambda entry: not entry["grave"])


def lines(entry: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What follows a finding's evidence, as labels and texts."""
    value = "" if entry["value"] is None else f" Start with {entry['setting']}: {advice.flow(entry['value'])}"
    result = [("try", entry["advice"] + value)]
    for offer in entry["remedies"][:_MOST_OFFERS]:
        needs = f", if you have {offer['needs']}" if offer["needs"] else ""
        result.append(("or add", f"{offer['name']}{needs}. {offer['shown'] or 'No gain from it has been measured.'}"))
    return [*result, ("test", entry["command"])]


def as_text(entry: Mapping[str, Any]) -> str:
    heading = f"{entry['name']}{' (grave)' if entry['grave'] else ''}: {entry['evidence']}"
    return printable("\n".join([heading, *(f"  {label + ':':<8}{text}" for label, text in lines(entry))]))
