"""All that the checks know of a run, and when they take a figure for sure.

A run of TRL, Unsloth or ms-swift, from its `trainer_state.json`. That file has metrics, and no settings.
"""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise, repeat
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from trl_ext.api.plugin import History
from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.pipeline.requirements import NO_REWARD
from trl_ext.runs import folder

_ENOUGH_GROUPS = 128
_STANDARD_ERRORS = 3
"""More than the usual 2, since a live run is looked at again and again."""
_SHORTEST_TREND = 10
"""In steps."""
_SIDE_REWARD = re.compile(
    r"format|xml|syntax|pars(e|ab)|style|struct|templat|length|brev|long|short|penal|punish|repet|cosine|think|"
    r"(?<![a-z])(tags?|len|steps|has|valid)(?![a-z])"
)
"""In the name of a reward that is about a completion's form, and not about whether it is right."""
_CORRECTNESS_METRICS = ("correct", "all_right", "all_wrong", "flattened", "held_out/pass@1")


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
    correctness_reward: str | None = None
    """The reward function that decides what is correct, if that is known."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What `run.json` holds. A stock run has none."""
    evals: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def from_run(
        cls, about: Mapping[str, Any], series: Mapping[str, Mapping[int, float]], evals: Sequence[Mapping[str, Any]]
    ) -> "Case":
        settings, weights = about.get("settings", {}), about.get("rewards")
        if weights is None:  # an older folder has the rewards in the order of its metrics
            given = chain(settings.get("reward_weights") or (), repeat(1.0))
            weights = dict(zip(reward_names(series), given, strict=False))
        chosen = about["recipe"].get("correctness_reward")
        decider = about.get("correctness_reward") or chosen or next(iter(weights), None)
        if decider and not chosen and is_side_reward(decider):  # it was only the first, and so the default
            decider = guess_correctness_reward(weights)
            series = {metric: values for metric, values in series.items() if metric not in _CORRECTNESS_METRICS}
        return cls(
            series=series,
            step=max(series.get("step", [0])),
            settings=settings,
            weights={name: weight for name, weight in weights.items() if name != NO_REWARD},
            correctness_reward=decider,
            metadata=about,
            evals=evals,
        )

    def has_trait(self, trait: str) -> bool:
        return any(trait in traits for traits in self.metadata.get("traits", {}).values())

    @property
    def draws_evenly(self) -> bool:
        """Whether early and late prompts are alike, so that a trend in their rewards is the policy's."""
        return not self.metadata.get("chooses_prompts")

    @property
    def is_guided(self) -> bool:
        """Whether a plugin writes rollouts that give a gradient, so that the policy's own need not give one yet."""
        return any(self.series.get("injected_tokens", {}).values()) and bool(self.lately("live_rows"))

    @property
    def accuracy(self) -> str | None:
        """The metric that holds the share of sampled completions that are correct, or one that is like it."""
        if "correct" in self.series and any(self.series["correct"].values()):
            return "correct"
        metric = f"rewards/{self.correctness_reward}/mean"
        means, spreads = self.series.get(metric, {}), self.series.get(f"rewards/{self.correctness_reward}/std", {})
        is_share = all(0 <= mean <= 1 for mean in means.values()) and all(std < 0.75 for std in spreads.values())
        return metric if means and is_share else None

    def gain_since(self, start: float, end: float) -> float:
        """Return how much accuracy has gained from that part of the run to its last fifth.

        Without an accuracy, the deciding or the total reward stands in, at two standard deviations to the unit.
        """
        metric, unit = self.accuracy, 1.0
        if metric is None:
            metric = f"rewards/{self.correctness_reward}/mean" if self.correctness_reward else "reward"
            unit = 2 * (self.mean(self.spread_of(metric)) or 0.5)
        return ((self.mean(metric, 0.8, 1) or 0) - (self.mean(metric, start, end) or 0)) / unit

    def spread_of(self, metric: str) -> str:
        """Name the metric with a reward's standard deviation. Before TRL 0.17 only the total had one."""
        own = metric.removesuffix("/mean") + "/std"
        return own if own in self.series else "reward_std"

    @property
    def learning_rate(self) -> float:
        """The run's highest. A stock run shows it in its metrics."""
        logged = self.series.get("learning_rate", {}).values()
        return float(self.settings.get("learning_rate") or max(logged, default=0))

    @property
    def lower_learning_rate(self) -> float | None:
        """A third of the run's, and at most 0.001."""
        return float(f"{min(self.learning_rate / 3, 1e-3):.1g}") or None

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
        groups = max(self._recent_steps * self.groups_per_step, 1)
        return share > limit + _STANDARD_ERRORS * math.sqrt(limit * (1 - limit) / groups)

    def luck(self, metric: str, spread: float, steps_before: float, steps_after: float) -> float:
        """Return how far luck could set apart a reward's means over two stretches of so many steps.

        `spread` is its standard deviation within a batch. A small batch hides how much prompts differ. The jumps from
        one logged value to the next show that, but for the largest, which may be the very change in question.
        """
        jumps = sorted(self._jumps(metric).values())[:-1]
        variance_of_a_step = max(spread**2 / self.groups_per_step, fmean(jumps or [0]))
        return _STANDARD_ERRORS * math.sqrt(variance_of_a_step * (1 / steps_before + 1 / steps_after))

    def _jumps(self, metric: str) -> dict[int, float]:
        """Estimate the variance of one step's value from each logged value and the one before it."""
        pairs = pairwise(self.series.get(metric, {}).items())
        return {step: (value - before) ** 2 / 2 * (step - earlier) for (earlier, before), (step, value) in pairs}

    @property
    def groups_seen(self) -> float:
        return self.step * self.groups_per_step

    @property
    def _recent_steps(self) -> int:
        return min(math.ceil(max(self.step / 5, _ENOUGH_GROUPS / self.groups_per_step)), self.step)

    @cached_property
    def groups_per_step(self) -> float:
        """Without the settings, a low estimate between 1 and 8: the more groups, the less the mean reward jumps."""
        try:
            groups = self.settings["generation_batch_size"] / self.settings["num_generations"]
            micro_steps = self.settings["steps_per_generation"] * self.settings["num_iterations"]
            return float(groups * self.settings["gradient_accumulation_steps"] / micro_steps)
        except KeyError:
            spreads = self.series.get("reward_std", {})
            noise = [
                jump / spreads[step] ** 2 for step, jump in self._jumps("reward").items() if spreads.get(step, 0) > 1e-9
            ]
            # The median of a squared normal deviate is 0.45, and half of that leaves a margin.
            return 1.0 if len(noise) < 5 else min(max(0.225 / max(median(noise), 1e-9), 1.0), 8.0)


def is_side_reward(name: str) -> bool:
    """Whether a reward's name says that it is about form or length, as `answer_format` or `TagCount` do."""
    return bool(_SIDE_REWARD.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def guess_correctness_reward(names: Collection[str]) -> str | None:
    """Return the one reward whose name suggests that it says what is correct. If several do, there is none."""
    for hint in ("accura|correct", "answer", ""):
        if found := [name for name in names if re.search(hint, name.lower()) and not is_side_reward(name)]:
            return found[0] if len(found) == 1 else None
    return None


def reward_names(series: Mapping[str, Any]) -> list[str]:
    metrics = (metric for metric in series if metric.startswith("rewards/") and metric.endswith("/mean"))
    return [metric.removeprefix("rewards/").removesuffix("/mean") for metric in metrics]


TRAINER_STATE_FILE = "trainer_state.json"
_Series = Mapping[str, Mapping[int, float]]
_METRIC_ALIASES = {
    "completion_length": "completions/mean_length",
    "response_clip_ratio": "completions/clipped_ratio",
    "clip_ratio": "clip_ratio/region_mean",
    "entropy/mean": "entropy",
}
"""What TRL before 0.17, Unsloth and ms-swift log, and TRL's name for it today."""


def find_trainer_state(home: Path) -> Path | None:
    """The state in a checkpoint, or the latest one in an `output_dir`."""
    checkpoints = [
        path for path in home.glob(f"checkpoint-*/{TRAINER_STATE_FILE}") if path.parent.name[11:].isdecimal()
    ]
    newest = sorted(checkpoints, key=lambda path: int(path.parent.name[11:]))[-1:]
    states = [*home.glob(TRAINER_STATE_FILE), *newest]
    return max(states, key=lambda path: path.stat().st_mtime, default=None)


def case_from_trainer_state(path: Path) -> Case:
    home = path.parent
    if (home / manifest.MANIFEST_NAME).exists() and (
        problem := manifest.verify_files(home, lambda name: name == path.name)
    ):
        raise UsageError(f"{home} is not whole: {problem}. Name another checkpoint.")
    try:
        state = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON ({error}). Name a run folder, or a whole {TRAINER_STATE_FILE}.") from None
    if not folder.matches_schema(state, {"log_history": [{"step": int}]}):
        raise UsageError(
            f"{path} has no log_history with an integer step in each entry. Name a run folder, or a trainer's {TRAINER_STATE_FILE}."
        )
    # transformers writes NaN as it is, so a null here is a value that was not measured.
    records = [{name: value for name, value in record.items() if value is not None} for record in state["log_history"]]
    series = _with_current_names(folder.to_metric_series(records))
    if "reward" not in series:
        raise UsageError(f"{path} holds no metrics of GRPO. If it is a GRPO run, wait for its logging_steps.")
    names = reward_names(series)
    return Case(
        series=series,
        step=max(series["step"]),
        weights=_infer_reward_weights(names, series),
        correctness_reward=guess_correctness_reward(names),
    )


def _with_current_names(logged: _Series) -> dict[str, dict[int, float]]:
    """Rename the metrics as TRL names them today. A run that was resumed after an upgrade has both kinds of name."""
    series: dict[str, dict[int, float]] = {}
    for name, values in logged.items():
        is_bare_reward = re.match("(eval_)?rewards/", name) and not name.endswith(("/mean", "/std"))
        current = f"{name}/mean" if is_bare_reward else _METRIC_ALIASES.get(name, name)
        known = series.get(current, {})
        series[current] = dict(sorted(({**known, **values} if name == current else {**values, **known}).items()))
    # A mean length that varies, and keeps coming back to one long maximum, has met the limit with every completion.
    lengths = series.get("completions/mean_length", {})
    limit = max(lengths.values(), default=0)
    at_limit = {step: float(length == limit) for step, length in lengths.items()}
    if limit >= 64 and 3 <= sum(at_limit.values()) < len(lengths):
        series.setdefault("completions/clipped_ratio", at_limit)
    if "frac_reward_zero_std" not in series and "reward_std" in series:  # which was then the mean within groups
        series["flat_steps"] = {step: float(spread == 0) for step, spread in series["reward_std"].items()}
    return series


def _infer_reward_weights(names: list[str], series: _Series) -> dict[str, float]:
    """Those with which the rewards' means add up to the total's. They are NaN if that does not settle them."""
    columns = [series[f"rewards/{name}/mean"] for name in names]
    steps = [step for step in series.get("reward", ()) if all(step in column for column in columns)]
    if not names or not steps:
        return dict.fromkeys(names, np.nan)
    means = np.array([[column[step] for column in columns] for step in steps])
    totals = np.array([series["reward"][step] for step in steps])
    fitted, _, rank, _ = np.linalg.lstsq(means, totals)
    for weights in (np.ones(len(names)), *[fitted] * int(rank == len(names) < len(steps))):
        if np.allclose(means @ weights, totals, rtol=1e-3, atol=1e-4):
            return dict(zip(names, weights.round(4).tolist(), strict=True))
    return dict.fromkeys(names, np.nan)
