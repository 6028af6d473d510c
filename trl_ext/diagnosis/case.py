"""All that the checks know of a run, and when they take a figure for sure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise, repeat
from statistics import fmean
from typing import Any, NamedTuple

from trl_ext.engine.signals import NO_REWARD
from trl_ext.findings import History

_ENOUGH_GROUPS = 128
_STANDARD_ERRORS = 3
"""More than the usual 2, since a live run is looked at again and again."""
_SHORTEST_TREND = 10
"""In steps."""


class Trend(NamedTuple):
    """A metric's mean over the first tenth of the run, and over the last fifth."""

    early: float
    late: float

    @property
    def gain(self) -> float:
        return self.late - self.early


@dataclass(frozen=True, kw_only=True)
class Case(History):
    settings: Mapping[str, Any] = field(default_factory=dict)
    """TRL's. Of a stock run, none are known."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """Of each reward function, as far as they are known."""
    decider: str | None = None
    """The reward function that decides what is correct."""
    about: Mapping[str, Any] = field(default_factory=dict)
    """What `run.json` holds. A stock run has none."""
    evals: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def of_run(
        cls, about: Mapping[str, Any], series: Mapping[str, Mapping[int, float]], evals: Sequence[Mapping[str, Any]]
    ) -> "Case":
        settings, weights = about.get("settings", {}), about.get("rewards")
        if weights is None:  # an older folder has the rewards in the order of its metrics
            given = chain(settings.get("reward_weights") or (), repeat(1.0))
            weights = dict(zip(reward_names(series), given, strict=False))
        decider = about.get("correctness_reward") or about["recipe"].get("correctness_reward")
        return cls(
            series=series,
            step=max(series.get("step", [0])),
            settings=settings,
            weights={name: weight for name, weight in weights.items() if name != NO_REWARD},
            decider=decider or next(iter(weights), None),
            about=about,
            evals=evals,
        )

    def has_trait(self, trait: str) -> bool:
        return any(trait in traits for traits in self.about.get("traits", {}).values())

    @property
    def draws_evenly(self) -> bool:
        """Whether early and late prompts are alike, so that a trend in their rewards is the policy's."""
        return not self.about.get("chooses_prompts")

    @property
    def accuracy(self) -> str | None:
        """The metric that holds the share of training completions that are correct, or one that is like it."""
        if "correct" in self.series and any(self.series["correct"].values()):
            return "correct"
        metric = f"rewards/{self.decider}/mean"
        values = self.series.get(metric, {}).values()
        return metric if values and all(0 <= value <= 1 for value in values) else None

    @property
    def lower_learning_rate(self) -> float | None:
        """A third of the run's. A stock run shows it in its metrics."""
        rate = self.settings.get("learning_rate") or max(self.series.get("learning_rate", {}).values(), default=0)
        return float(f"{rate / 3:.1g}") or None

    def trend(self, metric: str | None) -> Trend | None:
        """None while the run is too short for one."""
        values = self.series.get(metric or "", {})
        if metric is None or len(values) < 3 or max(values) < _SHORTEST_TREND:
            return None
        early, late = self.mean(metric, 0, 0.1), self.mean(metric, 0.8, 1)
        return None if early is None or late is None else Trend(early, late)

    def lately(self, metric: str | None) -> float | None:
        """The mean over the last fifth of the run, or over more if that has few groups."""
        return None if metric is None else self.mean(metric, 1 - self._recent_steps / max(self.step, 1))

    @property
    def in_recent_steps(self) -> str:
        """The steps of `lately`, in words."""
        first = self.step - self._recent_steps + 1
        return f"in step {self.step}" if first >= self.step else f"in steps {first} to {self.step}"

    def is_surely_above(self, share: float, limit: float) -> bool:
        """Whether luck cannot have put a share from `lately` above the limit. A group counts as one draw."""
        groups = max(self._recent_steps * self._groups_per_step, 1)
        return share > limit + _STANDARD_ERRORS * math.sqrt(limit * (1 - limit) / groups)

    def luck_in_trend(self, metric: str, spread: float) -> float:
        """How far luck could move a reward's `Trend.gain`. `spread` is its standard deviation within a batch.

        A small batch hides how much prompts differ. The jumps from one logged value to the next show that.
        """
        values = list(self.series[metric].values())
        variance_of_a_value = fmean((after - before) ** 2 for before, after in pairwise(values)) / 2
        variance_of_the_run = max(spread**2 / self.groups_seen, variance_of_a_value / len(values))
        return _STANDARD_ERRORS * math.sqrt((10 + 5) * variance_of_the_run)  # a tenth against a fifth

    @property
    def groups_seen(self) -> float:
        return self.step * self._groups_per_step

    @property
    def _recent_steps(self) -> int:
        return min(math.ceil(max(self.step / 5, _ENOUGH_GROUPS / self._groups_per_step)), self.step)

    @property
    def _groups_per_step(self) -> float:
        """Where it is not known, 1: few runs have less."""
        try:
            groups = self.settings["generation_batch_size"] / self.settings["num_generations"]
            micro_steps = self.settings["steps_per_generation"] * self.settings["num_iterations"]
            return float(groups * self.settings["gradient_accumulation_steps"] / micro_steps)
        except KeyError:
            return 1.0


def reward_names(series: Mapping[str, Any]) -> list[str]:
    metrics = (metric for metric in series if metric.startswith("rewards/") and metric.endswith("/mean"))
    return [metric.removeprefix("rewards/").removesuffix("/mean") for metric in metrics]
