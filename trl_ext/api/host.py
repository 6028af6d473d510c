"""Where a run stands. The pipeline and the driver move it; everything else reads it.

What each plugin did: its metrics for the logs, and its effects and time for the closing summary.

Each row's share of a batch's loss, under each of TRL's loss types.

What a `Run` needs of the engine, and what the engine needs of a trainer.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from trl_ext.api.episodes import AgentSetup, EpisodeStart
from trl_ext.api.plugin import Divergence
from trl_ext.api.types import Group, LogProbs, Prompt, Request, Rollout


@dataclass
class Clock:
    batch: int = 0
    """The number of the current batch, counted from 1. It is 0 before the first."""
    step: int = 0
    """The optimiser steps that had been taken when the current batch was drawn."""
    progress: float = 0.0
    """`step` as a share of the run's steps."""
    update: int = 0
    """The number of the current update on this batch, counted from 1. It is 0 while the batch is built."""
    iteration: int = 0
    """How many times the current update's rows have been trained on before (see `num_iterations`)."""
    current_step: int = 0
    """The optimiser steps that had been taken when the current update began."""
    policy_has_moved: bool = False
    """Whether an optimiser step may have changed the weights since the current batch was drawn."""

    def start_batch(self, step: int, progress: float) -> None:
        self.reset_to(self.batch + 1, step, progress)

    def start_update(self, update: int, iteration: int, step: int) -> None:
        self.update, self.iteration, self.current_step = update, iteration, step

    def reset_to(self, batch: int = 0, step: int = 0, progress: float = 0.0) -> None:
        """Stand at the start of a batch; by default, at that of the run."""
        self.batch, self.step, self.progress = batch, step, progress
        self.start_update(0, 0, step)
        self.policy_has_moved = False

    def to_state(self) -> dict[str, Any]:
        """The update is not saved: the trainer's own count of micro-steps gives it."""
        return {"batches": self.batch, "step": self.step, "progress": self.progress, "moved": self.policy_has_moved}

    def load_state(self, state: dict[str, Any]) -> None:
        self.reset_to(state["batches"], state["step"], state["progress"])
        self.policy_has_moved = state.get("moved", True)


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


def normalization_weights(
    loss_type: str, lengths: Sequence[int], micro_batches: Sequence[Sequence[int]], max_length: int | None
) -> list[float]:
    """For each row, the factor on each of its token losses that turns their sum into the loss of the whole batch.

    `lengths` counts the tokens under each row's loss mask.
    """
    rows = len(lengths)
    match loss_type:
        case "grpo" | "sapo":
            return [1 / (rows * max(length, 1)) for length in lengths]
        case "luspo":
            return [1 / rows for _ in lengths]
        case "dr_grpo":
            assert max_length is not None
            return [1 / (rows * max_length) for _ in lengths]
        case "dapo" | "cispo" | "vespo":
            return [1 / max(sum(lengths), 1)] * rows
        case "bnpo":
            scales = [0.0] * rows
            for batch in micro_batches:
                tokens = max(sum(lengths[index] for index in batch), 1)
                for index in batch:
                    scales[index] = 1 / (tokens * len(micro_batches))
            return scales
    raise ValueError(f"Unknown loss type {loss_type!r}")


if TYPE_CHECKING:
    import torch


class Services(Protocol):
    """The work that needs the model. Every call is made on all ranks, and gives the same result on each."""

    device: torch.device
    model_source: str
    reward_weights: Mapping[str, float]
    correctness_reward: str
    correct_threshold: float

    def generate_groups(
        self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None
    ) -> list[Group]: ...
    def generate(self, requests: Sequence[Request]) -> list[Rollout]: ...
    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]: ...
    def solution_turns(self, prompt: Prompt, solution: str) -> tuple[tuple[int, ...], ...]: ...
    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int], max_tokens: int | None
    ) -> Rollout: ...
    def tokenize(self, prompt: Prompt) -> list[int]: ...
    def vocabulary(self) -> Mapping[str, int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def quote(self, text: str) -> str: ...
    def score(self, groups: Sequence[Group]) -> list[Group]: ...
    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]: ...
    def auxiliary_logprobs(
        self, key: str, rollouts: Sequence[Rollout], temperature: float | None
    ) -> list[LogProbs]: ...
    def divergences(self, key: str, rollouts: Sequence[Rollout], kind: Divergence) -> list[tuple[float, ...]]: ...
    def snapshot(self, key: str) -> None: ...
    def once(self, function: Callable[[], T]) -> T: ...
    def sync_errors(self) -> None: ...
    def propagate_errors(self) -> AbstractContextManager[None]: ...


class Host(Protocol):
    """All that a `Run` sees of the engine."""

    args: Any
    dataset: Any
    agent: AgentSetup
    dataset_size: int | None
    """The prompts in the training set; None for a stream."""
    batch_prompts: int
    clock: Clock
    metrics: MetricsTracker
    sampled_groups: list[Group]
    """The groups that have been drawn for the current batch."""
    groups_to_drop: list[tuple[str, Group]]
    """The groups to drop after the last editor unless one changes them, each with the plugin that gave it up."""

    @property
    def services(self) -> Services: ...
    @property
    def plugin_names(self) -> tuple[str, ...]: ...
    @property
    def epochs(self) -> float | None: ...
    def plugins_with(self, hook: str) -> list[str]: ...
    def select_prompts(self, count: int) -> list[int]: ...
    def generate_groups(self, prompt_ids: Sequence[int]) -> list[Group]: ...
    def model_key(self, plugin: str, name: str) -> str: ...
    def queue_extra_step(self, plugin: str, groups: Sequence[Group], when: Literal["before", "after"]) -> None: ...
    def describe_overrun(self, length: int, unit: Literal["steps", "batches"]) -> str | None: ...
    def warn(self, message: str) -> None: ...
