"""What a diagnosis reads and says, and how a plugin offers itself as a fix. docs/diagnose.md lists the findings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong with a run."""

    name: str
    """Such as "entropy-collapse". A `Remedy` refers to it by this."""
    evidence: str
    """A sentence, with the numbers."""
    advice: str
    """What to try, in words."""
    setting: str
    """The recipe key to change. In a plugin's finding, it may be one of that plugin's options."""
    value: Any = None
    """The value to try for `setting`, if one can be named."""
    grave: bool = False
    """Whether the run is surely being wasted. Training then says so at once."""


@dataclass(frozen=True)
class Remedy:
    """An entry of `Plugin.remedies`: `trl-ext diagnose` then offers the plugin for this finding."""

    finding: str
    needs: str = ""
    """What the user must have for it, such as "worked solutions"."""
    shown: str = ""
    """The gain that it was measured to bring, and where. Without one, the user is told that there is none."""
    options: Mapping[str, Any] | None = None
    """Options to try it with."""
    columns: tuple[str, ...] = ()
    """The dataset columns that hold what it `needs`. If a run has them, the printed comparison tests the plugin."""


@dataclass(frozen=True, kw_only=True)
class History:
    """A run's metrics so far."""

    series: Mapping[str, Mapping[int, float]]
    """Each metric's values, by ascending step. A value stands for the steps since the one before it."""
    step: int

    def mean(self, metric: str, start: float = 0.0, end: float = 1.0) -> float | None:
        """The mean between two shares of the steps up to the metric's last value. None if it was never logged."""
        values = self.series.get(metric)
        if not values:
            return None
        last = max(values)
        if last == 0:
            return values[0]
        total, covered, previous = 0.0, 0.0, 0
        for step, value in values.items():
            overlap = min(step, end * last) - max(previous, start * last)
            if overlap > 0:
                total, covered = total + overlap * value, covered + overlap
            previous = step
        return total / covered if covered else None
