"""The data that the diagnosis rules read about one run, and the statistical tests that they share.

A `Case` is built from a run folder, or from the `trainer_state.json` of a "stock" run: one that was trained by TRL,
Unsloth or ms-swift without trl-ext. That file holds metrics but no settings, so some settings are inferred.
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
from trl_ext.runs.folder import matches_schema, to_metric_series

TRAINER_STATE_FILE = "trainer_state.json"
_MIN_RECENT_GROUPS = 128
"""`Case.recent_mean` covers at least this many groups, if the run has had that many."""
_MIN_TREND_STEPS = 10
_STANDARD_ERRORS = 3
"""The margin of a significance test. It is more than the usual 2, because a live run is tested again and again."""
_FORMAT_REWARD_NAME = re.compile(
    r"format|xml|syntax|pars(e|ab)|style|struct|templat|length|brev|long|short|penal|punish|repet|cosine|think|"
    r"(?<![a-z])(tags?|len|steps|has|valid)(?![a-z])"
)
"""Matches the name of a reward for a completion's format or length, as opposed to its correctness."""
_CORRECTNESS_METRICS = ("correct", "all_right", "all_wrong", "flattened", "held_out/pass@1")
"""The metrics that depend on which reward decides correctness."""
_METRIC_ALIASES = {
    "completion_length": "completions/mean_length",
    "response_clip_ratio": "completions/clipped_ratio",
    "clip_ratio": "clip_ratio/region_mean",
    "entropy/mean": "entropy",
}
"""Maps the metric names of TRL before 0.17, Unsloth and ms-swift to TRL's current names."""
_Series = Mapping[str, Mapping[int, float]]


class Trend(NamedTuple):
    """A metric's mean over the first tenth of the run, and over the last fifth."""

    early: float
    late: float

    @property
    def gain(self) -> float:
        return self.late - self.early


@dataclass(frozen=True, kw_only=True)
class Case(History):
    """Everything that the diagnosis rules know about one run: its metrics, and its settings where they are known."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the run's `GRPOConfig`. Empty for a stock run."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """The weight of each reward function. NaN where a stock run's metrics do not determine it."""
    correctness_reward: str | None = None
    """The name of the reward function that decides whether a completion is correct, if it is known."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The contents of `run.json`. Empty for a stock run."""
    evals: Sequence[Mapping[str, Any]] = ()
    """The summary of each held-out evaluation. Empty for a stock run."""

    @classmethod
    def from_run(
        cls, metadata: Mapping[str, Any], series: Mapping[str, Mapping[int, float]], evals: Sequence[Mapping[str, Any]]
    ) -> "Case":
        """Build the case of a trl-ext run from the contents of `run.json`, its metrics and its evaluations."""
        settings, weights = metadata.get("settings", {}), metadata.get("rewards")
        if weights is None:  # an older run folder lists the rewards only in its metrics, in order
            given_weights = chain(settings.get("reward_weights") or (), repeat(1.0))
            weights = dict(zip(reward_names(series), given_weights, strict=False))
        named_in_recipe = metadata["recipe"].get("correctness_reward")
        correctness_reward = metadata.get("correctness_reward") or named_in_recipe or next(iter(weights), None)
        if correctness_reward and not named_in_recipe and is_format_reward(correctness_reward):
            # A format reward was used only because it came first, so the metrics of correctness are misleading.
            correctness_reward = guess_correctness_reward(weights)
            series = {metric: values for metric, values in series.items() if metric not in _CORRECTNESS_METRICS}
        return cls(
            series=series,
            step=max(series.get("step", [0])),
            settings=settings,
            weights={name: weight for name, weight in weights.items() if name != NO_REWARD},
            correctness_reward=correctness_reward,
            metadata=metadata,
            evals=evals,
        )

    def has_trait(self, trait: str) -> bool:
        """Return whether any plugin of the run has this trait."""
        return any(trait in traits for traits in self.metadata.get("traits", {}).values())

    @property
    def samples_prompts_evenly(self) -> bool:
        """Whether no plugin chooses the prompts. Only then does a trend in the rewards reflect the policy alone."""
        return not self.metadata.get("chooses_prompts")

    @property
    def learns_from_injected_rollouts(self) -> bool:
        """Whether a plugin adds rollouts and there is a gradient, so that the policy need not succeed alone yet."""
        return any(self.series.get("injected_tokens", {}).values()) and bool(self.recent_mean("live_rows"))

    @property
    def accuracy_metric(self) -> str | None:
        """The name of the metric that holds the training accuracy, or None if there is none.

        That is `correct`, or else the mean of the correctness reward if its scores appear to lie between 0 and 1.
        """
        if "correct" in self.series and any(self.series["correct"].values()):
            return "correct"
        metric = f"rewards/{self.correctness_reward}/mean"
        means, stds = self.series.get(metric, {}), self.series.get(f"rewards/{self.correctness_reward}/std", {})
        is_fraction = all(0 <= mean <= 1 for mean in means.values()) and all(std < 0.75 for std in stds.values())
        return metric if means and is_fraction else None

    def accuracy_gain_since(self, start: float, end: float) -> float:
        """Return the accuracy in the last fifth of the run minus the accuracy between two fractions of the run.

        Without an accuracy metric, the correctness reward or else the total reward is used. A gain of two standard
        deviations then counts as 1.
        """
        metric, unit = self.accuracy_metric, 1.0
        if metric is None:
            metric = f"rewards/{self.correctness_reward}/mean" if self.correctness_reward else "reward"
            unit = 2 * (self.mean(self.std_metric(metric)) or 0.5)
        return ((self.mean(metric, 0.8, 1) or 0) - (self.mean(metric, start, end) or 0)) / unit

    def std_metric(self, metric: str) -> str:
        """Return the name of the metric with a reward's standard deviation. Before TRL 0.17 only the total had one."""
        name = metric.removesuffix("/mean") + "/std"
        return name if name in self.series else "reward_std"

    @property
    def learning_rate(self) -> float:
        """The peak learning rate. For a stock run it is read from the metrics."""
        logged = self.series.get("learning_rate", {}).values()
        return float(self.settings.get("learning_rate") or max(logged, default=0))

    @property
    def suggested_learning_rate(self) -> float | None:
        """A lower learning rate to try: about a third of the run's, and at most 0.001."""
        return float(f"{min(self.learning_rate / 3, 1e-3):.1g}") or None

    def trend(self, metric: str | None) -> Trend | None:
        """Return the metric's early and late means, or None if it is missing or the run is too short."""
        values = self.series.get(metric or "", {})
        if metric is None or len(values) < 3 or max(values) < _MIN_TREND_STEPS:
            return None
        early, late = self.mean(metric, 0, 0.1), self.mean(metric, 0.8, 1)
        return None if early is None or late is None else Trend(early, late)

    def recent_mean(self, metric: str | None) -> float | None:
        """Return the metric's mean over the last fifth of the run, or over more steps if that fifth has few groups."""
        return None if metric is None else self.mean(metric, 1 - self._recent_steps / max(self.step, 1))

    @property
    def in_recent_steps(self) -> str:
        """The steps that `recent_mean` covers, as a phrase such as "in steps 81 to 100"."""
        first = self.step - self._recent_steps + 1
        return f"in step {self.step}" if first >= self.step else f"in steps {first} to {self.step}"

    def is_significantly_above(self, fraction: float, limit: float) -> bool:
        """Return whether a fraction from `recent_mean` exceeds the limit by more than noise. A group is one sample."""
        groups = max(self._recent_steps * self.groups_per_step, 1)
        return fraction > limit + _STANDARD_ERRORS * math.sqrt(limit * (1 - limit) / groups)

    def noise_margin(self, metric: str, std: float, steps_before: float, steps_after: float) -> float:
        """Return how far apart noise alone could put a reward's means over two windows with these numbers of steps.

        `std` is the reward's standard deviation within a batch. A small batch hides how much the prompts differ, so the
        jumps between logged values are used too. The largest jump is left out, because it may be the change that is
        being tested.
        """
        variances = sorted(self._step_variances(metric).values())[:-1]
        step_variance = max(std**2 / self.groups_per_step, fmean(variances or [0]))
        return _STANDARD_ERRORS * math.sqrt(step_variance * (1 / steps_before + 1 / steps_after))

    def _step_variances(self, metric: str) -> dict[int, float]:
        """Estimate the variance of one step's value from each logged value and the value before it."""
        pairs = pairwise(self.series.get(metric, {}).items())
        return {step: (value - before) ** 2 / 2 * (step - earlier) for (earlier, before), (step, value) in pairs}

    @property
    def groups_seen(self) -> float:
        return self.step * self.groups_per_step

    @property
    def _recent_steps(self) -> int:
        return min(math.ceil(max(self.step / 5, _MIN_RECENT_GROUPS / self.groups_per_step)), self.step)

    @cached_property
    def groups_per_step(self) -> float:
        """The number of groups in one optimiser step.

        For a stock run this is a low estimate between 1 and 8: the more groups, the less the mean reward jumps.
        """
        try:
            groups = self.settings["generation_batch_size"] / self.settings["num_generations"]
            micro_steps = self.settings["steps_per_generation"] * self.settings["num_iterations"]
            return float(groups * self.settings["gradient_accumulation_steps"] / micro_steps)
        except KeyError:
            stds = self.series.get("reward_std", {})
            noise = [
                variance / stds[step] ** 2
                for step, variance in self._step_variances("reward").items()
                if stds.get(step, 0) > 1e-9
            ]
            # The median of a squared standard normal variable is 0.45. Using half of that keeps the estimate low.
            return 1.0 if len(noise) < 5 else min(max(0.225 / max(median(noise), 1e-9), 1.0), 8.0)


def is_format_reward(name: str) -> bool:
    """Return whether a reward's name suggests that it scores format or length, as `answer_format` and `TagCount` do."""
    return bool(_FORMAT_REWARD_NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def guess_correctness_reward(names: Collection[str]) -> str | None:
    """Guess from the rewards' names which one decides correctness. Return None if no name, or several, fit best."""
    for hint in ("accura|correct", "answer", ""):
        if found := [name for name in names if re.search(hint, name.lower()) and not is_format_reward(name)]:
            return found[0] if len(found) == 1 else None
    return None


def reward_names(series: Mapping[str, Any]) -> list[str]:
    """Return the names of the reward functions that have a `rewards/NAME/mean` metric."""
    metrics = (metric for metric in series if metric.startswith("rewards/") and metric.endswith("/mean"))
    return [metric.removeprefix("rewards/").removesuffix("/mean") for metric in metrics]


def find_trainer_state(directory: Path) -> Path | None:
    """Return the newest `trainer_state.json` in a checkpoint or an `output_dir`, or None if there is none."""
    checkpoints = [
        path for path in directory.glob(f"checkpoint-*/{TRAINER_STATE_FILE}") if path.parent.name[11:].isdecimal()
    ]
    newest = sorted(checkpoints, key=lambda path: int(path.parent.name[11:]))[-1:]
    states = [*directory.glob(TRAINER_STATE_FILE), *newest]
    return max(states, key=lambda path: path.stat().st_mtime, default=None)


def case_from_trainer_state(path: Path) -> Case:
    """Build the case of a stock run from its `trainer_state.json`.

    Raises:
        UsageError: If the file is damaged or unreadable, or holds no GRPO metrics.
    """
    directory = path.parent
    if (directory / manifest.MANIFEST_NAME).exists() and (
        problem := manifest.verify_files(directory, lambda name: name == path.name)
    ):
        raise UsageError(f"{directory} is incomplete or damaged: {problem}. Give another checkpoint.")
    try:
        state = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not JSON ({error}). Give a run folder, or a complete {TRAINER_STATE_FILE}."
        ) from None
    if not matches_schema(state, {"log_history": [{"step": int}]}):
        raise UsageError(
            f"{path} has no log_history with an integer step in each entry. "
            f"Give a run folder, or a trainer's {TRAINER_STATE_FILE}."
        )
    # transformers writes NaN as it is, so a null here is a value that was not measured.
    records = [{name: value for name, value in record.items() if value is not None} for record in state["log_history"]]
    series = _with_current_names(to_metric_series(records))
    if "reward" not in series:
        raise UsageError(
            f"{path} holds no metrics of GRPO. If it is a GRPO run, wait until it has logged (logging_steps)."
        )
    names = reward_names(series)
    return Case(
        series=series,
        step=max(series["step"]),
        weights=_infer_reward_weights(names, series),
        correctness_reward=guess_correctness_reward(names),
    )


def _with_current_names(logged: _Series) -> dict[str, dict[int, float]]:
    """Give the metrics TRL's current names, and derive the missing ones that can be estimated.

    A run that was resumed after an upgrade of TRL has both names for a metric. Its values are merged.
    """
    series: dict[str, dict[int, float]] = {}
    for name, values in logged.items():
        is_bare_reward = re.match("(eval_)?rewards/", name) and not name.endswith(("/mean", "/std"))
        current = f"{name}/mean" if is_bare_reward else _METRIC_ALIASES.get(name, name)
        existing = series.get(current, {})
        series[current] = dict(sorted(({**existing, **values} if name == current else {**values, **existing}).items()))
    # If the mean length varies but keeps returning to the same large maximum, that maximum is the length limit, and
    # every completion of those steps was truncated.
    lengths = series.get("completions/mean_length", {})
    limit = max(lengths.values(), default=0)
    at_limit = {step: float(length == limit) for step, length in lengths.items()}
    if limit >= 64 and 3 <= sum(at_limit.values()) < len(lengths):
        series.setdefault("completions/clipped_ratio", at_limit)
    if "frac_reward_zero_std" not in series and "reward_std" in series:
        # Older TRL logs reward_std as the mean over groups, so 0 means that every group had zero variance.
        series["flat_steps"] = {step: float(std == 0) for step, std in series["reward_std"].items()}
    return series


def _infer_reward_weights(names: list[str], series: _Series) -> dict[str, float]:
    """Return the weights with which the rewards' means add up to the total, or NaNs if they are not determined."""
    columns = [series[f"rewards/{name}/mean"] for name in names]
    steps = [step for step in series.get("reward", ()) if all(step in column for column in columns)]
    if not names or not steps:
        return dict.fromkeys(names, np.nan)
    means = np.array([[column[step] for column in columns] for step in steps])
    totals = np.array([series["reward"][step] for step in steps])
    fitted, _, rank, _ = np.linalg.lstsq(means, totals)
    candidates: list[Any] = [np.ones(len(names))]
    if rank == len(names) < len(steps):  # only then is the fit unique, and tested by the data
        candidates.append(fitted)
    for weights in candidates:
        if np.allclose(means @ weights, totals, rtol=1e-3, atol=1e-4):
            return dict(zip(names, weights.round(4).tolist(), strict=True))
    return dict.fromkeys(names, np.nan)
