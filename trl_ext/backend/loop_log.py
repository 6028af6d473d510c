"""TRL's metrics and its table of completions, and messages to the user."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from trl_ext.api.types import Group
from trl_ext.backend import loop_completions_log as completions_log
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.text import sanitise_text

logger = logging.getLogger("trl_ext")
_CLIP_SHARES = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")


class TrlLog:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def _metrics(self) -> dict[str, list[float]]:
        metrics: dict[str, list[float]] = self._trainer._metrics["train"]
        return metrics

    def add(self, name: str, value: float) -> None:
        self._metrics[name].append(value)

    def set(self, name: str, value: float) -> None:
        self._metrics[name] = [value]

    @contextmanager
    def merge_pass_metrics(self, shares: Sequence[float], partial: Sequence[str]) -> Iterator[None]:
        logged: defaultdict[str, list[float]] = defaultdict(list)
        with patch_attributes(self._trainer, _metrics={"train": logged}):
            yield
        covered = math.fsum(shares)
        for name, values in logged.items():
            if name in _CLIP_SHARES:  # a dead row is never clipped, so it only joins the denominator
                values = [float(np.dot(values, shares))]
            elif name == "clip_ratio/low_min" and not math.isclose(covered, 1):
                values = [0.0]
            elif not covered:  # with no tokens on any rank, TRL logs an entropy of 0
                continue
            elif name in ("entropy", "kl"):  # the KL of a pass without tokens under the penalty is NaN
                weights = np.where(np.isnan(values), 0, shares)
                values = [float(np.average(np.nan_to_num(values), weights=weights))] if weights.any() else []
            self._metrics[f"{name}/trained" if name.partition("/")[0] in partial else name].extend(values)

    def pending_metrics(self) -> dict[str, float]:
        known = {name: [value for value in values if not math.isnan(value)] for name, values in self._metrics.items()}
        return {name: sum(values) / len(values) for name, values in known.items() if values}

    def drop_clip_ratios(self) -> None:
        for name in list(self._metrics):
            if name.startswith(("clip_ratio/", "cispo_")):
                del self._metrics[name]

    def set_completions_table(self, groups: Sequence[Group], log_columns: Sequence[Mapping[str, Any]]) -> None:
        completions_log.write_completions_table(self._trainer, groups, log_columns)

    def warn(self, message: str) -> None:
        if self._trainer.accelerator.is_main_process:
            logger.warning(message)

    def info(self, message: str) -> None:
        self._trainer.accelerator.print(sanitise_text(f"trl-ext: {message}"))
