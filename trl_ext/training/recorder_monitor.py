"""Diagnoses a run as it trains. It says a grave finding once, as soon as that is sure, and all of them at the end."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trl_ext import diagnosis
from trl_ext.api.plugin_findings import History
from trl_ext.diagnosis.case import Case
from trl_ext.errors import PluginError, UsageError
from trl_ext.pipeline import hook_results as checks
from trl_ext.runs import folder
from trl_ext.training.session import Session

_GROWTH = 1.05
"""A look reads the whole history, so the next one comes once that has grown by this factor."""


class DiagnosisMonitor:
    """Runs on the rank that writes the run folder."""

    def __init__(self, session: Session, home: Path) -> None:
        self._session, self._log, self._home = session, session.backend.log, home
        self._series: dict[str, dict[int, float]] = {}
        self._next_look = 0.0
        self._said: set[tuple[str | None, str]] = set()
        self._broken: set[str] = set()

    def see(self, record: Mapping[str, Any]) -> None:
        """Take in one line of the metrics."""
        for name, values in folder.to_metric_series([record]).items():
            self._series.setdefault(name, {}).update(values)

    def is_due(self, step: int) -> bool:
        return step >= self._next_look

    def history(self) -> History:
        """With what TRL has gathered since it last logged, so that `logging_steps` delays no finding."""
        step, series = self._session.backend.loop.step, dict(self._series)
        for name, values in folder.to_metric_series([{"step": step, **self._log.pending_metrics()}]).items():
            series[name] = series.get(name, {}) | values
        return History(series=series, step=step)

    def plugins_findings(self, history: History) -> list[dict[str, Any]]:
        """As `run.json` holds them. A fault in this hook is no reason to lose a run."""
        pipeline, found = self._session.pipeline, []
        if pipeline is None:
            return []
        for name in pipeline.plugins_with("diagnose"):
            if name in self._broken:
                continue
            try:
                findings = pipeline.registry.call(name, "diagnose", checks.check_findings, history=history)
            except (PluginError, UsageError) as error:
                self._broken.add(name)
                self._log.warn(f"{str(error).rstrip('.')}. Training goes on without its findings.")
            else:
                found += [folder.to_json_safe(asdict(finding)) | {"plugin": name} for finding in findings]
        return found

    def look(self, about: Mapping[str, Any], history: History, evals: Sequence[Mapping[str, Any]]) -> None:
        self._next_look = history.step * _GROWTH
        with self._sparing_the_run():
            for entry in diagnosis.diagnose(Case.from_run(about, history.series, evals), self._home):
                if entry["grave"] and (key := (entry["plugin"], entry["name"])) not in self._said:
                    self._said.add(key)
                    self._log.warn(f"At step {history.step}, {diagnosis.format_finding(entry)}")

    def conclude(self, about: Mapping[str, Any], evals: Sequence[Mapping[str, Any]]) -> None:
        with self._sparing_the_run():
            for entry in diagnosis.diagnose(Case.from_run(about, self.history().series, evals), self._home):
                self._log.info(diagnosis.format_finding(entry))

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        """A diagnosis reads whatever rewards log, and every installed plugin's remedies. Neither may end a run."""
        try:
            yield
        except Exception as error:
            self._next_look = math.inf
            self._log.warn(f"The run could not be diagnosed ({type(error).__name__}: {error}). It is not affected.")
