"""What each plugin did: its metrics for the logs, and its effects and time for the closing summary."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Gather = Callable[[list[T]], list[T]]
"""Joins the lists of all ranks, in rank order."""

RecordKind = Literal["mean", "sum", "effect", "fault", "change"]
"""A plugin counts its own effects. A change is one that the core has seen in a hook's result, and is no metric."""
_CHANGES = "changes_by_"
_Key = tuple[str, str, RecordKind]  # plugin, metric, kind


@dataclass(frozen=True)
class PluginSummary:
    """One line of the closing summary."""

    plugin: str
    effects: dict[str, float]
    idle_reason: str
    """Empty if the plugin had an effect."""
    time_share: float


class MetricsTracker:
    def __init__(self) -> None:
        self.on_micro_batch = False
        """Whether hooks are running on this rank's own rows, rather than alike on every rank."""
        self.idle_reasons: dict[str, str] = {}
        self.plugins_counting_effects: set[str] = set()
        """The plugins that have counted an effect of their own, if only one of 0."""
        self._timers: list[tuple[float, float]] = []
        self.reset()

    def reset(self) -> None:
        """Forget the effects, times and metrics of any earlier run."""
        self.effects: dict[str, dict[str, float]] = {}
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._pending: dict[bool, list[tuple[_Key, Any, Any]]] = {False: [], True: []}

    def record(self, plugin: str, metric: str, kind: RecordKind, value: Any, weight: Any = 1.0) -> None:
        """Note a number or a one-element tensor. A tensor is first read in `flush`, so nothing waits for the device."""
        value, weight = (x.detach() if hasattr(x, "detach") else float(x) for x in (value, weight))
        self._pending[self.on_micro_batch].append(((plugin, metric, kind), value, weight))
        if kind == "effect":
            self.plugins_counting_effects.add(plugin)

    def flush(self, gather: Gather[Any]) -> tuple[dict[str, float], list[tuple[str, str]]]:
        """This step's metrics over all ranks, and the (plugin, message) of each fault that was recorded as true."""
        shared, own = _read(self._pending[False]), _read(self._pending[True])
        self._pending = {False: [], True: []}
        totals: defaultdict[_Key, float] = defaultdict(float)
        weights: defaultdict[_Key, float] = defaultdict(float)
        for key, value, weight in shared + gather(own):
            totals[key] += value * weight
            weights[key] += weight
        metrics, faults = {}, []
        for key, total in totals.items():
            plugin, metric, kind = key
            if kind == "fault":
                if total:
                    faults.append((plugin, metric))
                continue
            if kind == "change":
                metric = _CHANGES + metric
            else:
                metrics[f"{plugin}/{metric}"] = total / weights[key] if kind == "mean" else total
            if kind == "effect" or (kind == "change" and total):
                effects = self.effects.setdefault(plugin, {})
                effects[metric] = effects.get(metric, 0.0) + total
        return metrics, faults

    def pending_errors(self, gather: Gather[Any]) -> list[tuple[str, str]]:
        """Those that `flush` would give now. The metrics stay pending."""
        records = [record for pending in self._pending.values() for record in pending if record[0][2] == "fault"]
        return gather([(plugin, message) for (plugin, message, _), value, _ in _read(records) if value])

    def start_timer(self) -> None:
        self._timers.append((time.perf_counter(), sum(self.seconds.values())))

    def stop_timer(self, plugin: str) -> float:
        """Charge the time since `start_timer` to `plugin`, less what was charged to any plugin meanwhile."""
        start, charged_before = self._timers.pop()
        seconds = time.perf_counter() - start - (sum(self.seconds.values()) - charged_before)
        self.seconds[plugin] += seconds
        return seconds

    @contextmanager
    def timed(self, plugin: str) -> Iterator[None]:
        """Charge work that the core does for a plugin, outside its hooks."""
        self.start_timer()
        try:
            yield
        finally:
            self.stop_timer(plugin)

    def summarize(self, plugin: str, run_seconds: float) -> PluginSummary:
        effects = self.effects.get(plugin, {})
        effects = {name: total for name, total in effects.items() if not name.startswith(_CHANGES)} or effects
        reason = self.idle_reasons.get(plugin, "its hooks changed nothing")
        return PluginSummary(
            plugin, effects, "" if any(effects.values()) else reason, self.seconds[plugin] / run_seconds
        )


def _read(records: list[tuple[_Key, Any, Any]]) -> list[tuple[_Key, float, float]]:
    """The records as plain numbers, without those that have no weight."""
    return [(key, float(value), float(weight)) for key, value, weight in records if weight]
