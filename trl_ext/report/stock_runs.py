"""Finds the runs for a report: run folders, and "stock" runs, of which there is only a `trainer_state.json`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trl_ext.diagnosis.case import TRAINER_STATE_FILE, Case, case_from_trainer_state, find_trainer_state
from trl_ext.errors import UsageError
from trl_ext.runs.folder import COMPARISON_FILE, RUN_FILE, Arm, Record, RunFolder, find_arms, find_runs, logger


@dataclass(frozen=True)
class StockRun(RunFolder):
    """A run that TRL, Unsloth or ms-swift trained without trl-ext. `path` is its `trainer_state.json`."""

    @cached_property
    def case(self) -> Case:
        return case_from_trainer_state(self.path)

    @cached_property
    def metadata(self) -> Record:
        """That file holds no settings. The others that TRL saves are pickled, so reading them could run code."""
        return {"seed": None, "plugins": {}, "recipe": {}, "versions": {}, "finished": True}

    @cached_property
    def evals(self) -> list[Record]:
        return []

    @property
    def groups(self) -> list[Record]:
        return []

    @cached_property
    def series(self) -> dict[str, dict[int, float]]:
        return {name: dict(values) for name, values in self.case.series.items()}


def find_report_arms(paths: Sequence[str]) -> list[Arm]:
    """Do what `find_arms` does, and add an arm for each stock run, named after its folder.

    Raises:
        UsageError: If a path holds no run of either kind.
    """
    with_run_folders, stock_runs = [], dict[Path, StockRun]()
    for given in paths:
        path = Path(given).expanduser().resolve()
        has_run_folders, (found, problems) = bool(find_runs(path)), _find_stock_runs(path)
        if not has_run_folders and not found:
            raise problems[0] if problems else _no_run_error(given)
        for problem in problems:
            logger.warning(f"{problem} The report leaves it out.")
        with_run_folders += [given] * has_run_folders
        stock_runs |= found
    root = os.path.commonpath([folder.parent for folder in stock_runs]) if stock_runs else ""
    stock_arms = [Arm(folder.relative_to(root).as_posix(), [run]) for folder, run in stock_runs.items()]
    return (find_arms(with_run_folders) if with_run_folders else []) + stock_arms


def _find_stock_runs(path: Path) -> tuple[dict[Path, StockRun], list[UsageError]]:
    """Return the stock runs at or under `path` by their folders, and the error of each that cannot be read."""
    candidates = {path.parent: path} if path.is_file() else {}
    for parent, children, files in os.walk(path):
        children.sort()
        if RUN_FILE in files or COMPARISON_FILE in files:
            children.clear()
        elif state_file := find_trainer_state(Path(parent)):
            candidates[Path(parent)] = state_file
            children[:] = [name for name in children if not name.startswith("checkpoint-")]
    runs, problems = {}, []
    for folder, state_file in candidates.items():
        try:
            if (run := StockRun(state_file)).series:
                runs[folder] = run
        except UsageError as error:
            problems.append(error)
    return runs, problems


def _no_run_error(path: str) -> UsageError:
    return UsageError(
        f"There is no run in {path}: it has neither {RUN_FILE} nor {TRAINER_STATE_FILE}. Give the output_dir of a run "
        "or of trl-ext compare, or a folder of runs."
    )
