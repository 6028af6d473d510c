"""Diagnosis rules about rewards: whether they give a learning signal, and whether they move in the right direction.

Each `check_*` function takes a `Case` and yields its findings. docs/diagnose.md lists the findings.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from trl_ext.api.plugin import Finding
from trl_ext.diagnosis.case import Case, is_format_reward
from trl_ext.pipeline.requirements import LEARNS_FROM_SINGLE_ROWS, LEARNS_WITHOUT_REWARDS

_ZERO_VARIANCE_LIMIT, _GRAVE_ZERO_VARIANCE_LIMIT = 0.6, 0.85
"""The fraction of zero-variance groups at which there is a finding, and at which it is grave."""
_SWAMPING_RATIO = 10
"""A reward swamps the correctness reward if its weighted standard deviation is this many times as large."""
_MIN_GROUPS_FOR_CONSTANT = 50
"""A constant reward is grave only after this many groups."""
_NO_SIGNAL_LIMIT = 0.98
"""At this fraction of zero-variance groups, more sampling finds almost nothing to learn from."""
_CLEAR_ACCURACY_GAIN = 0.15
_CLEAR_REWARD_CHANGE = 0.5
"""In units of the reward's standard deviation within a batch."""
_MIN_FALL_STEPS = 5
_MIN_WINDOW_GROUPS = 12
"""A window with fewer groups may by chance hold only hard prompts, or only easy ones."""


def check_constant_rewards(case: Case) -> Iterator[Finding]:
    """Find rewards that never vary, and so give no advantages.

    A reward that is always earned, or a penalty that is never given, is not reported if another reward varies.
    """
    if "completions/mean_length" not in case.series:  # nothing has been logged yet
        return
    weighted = [name for name, weight in case.weights.items() if weight]
    constant = [name for name in weighted if not _ever_varied(case, name)]
    for name in constant:
        mean = case.mean(f"rewards/{name}/mean")
        is_essential = name == case.correctness_reward or constant == weighted
        if mean is not None:
            is_satisfied = mean > 0 or "penal" in name.lower() or "punish" in name.lower()
            is_all_or_nothing = name == case.correctness_reward and mean in (0, 1)
            if constant == weighted and is_all_or_nothing and any(check_zero_variance_groups(case)):
                continue  # the finding all-wrong or all-right covers this, with better advice
            if is_satisfied and constant != weighted:
                continue
        problem = "gave no completion a score" if mean is None else f"never varied within a batch (mean {mean:.3g})"
        may_improve = case.learns_from_injected_rollouts and not case.metadata.get("finished")
        has_other_signal = may_improve or case.has_trait(LEARNS_WITHOUT_REWARDS)
        yield Finding(
            name="constant-reward",
            evidence=f"The reward {name!r} {problem} in {case.step} steps, so the model cannot learn from it.",
            advice="Read some completions (log_completions), and check that the reward finds both the model's answer "
            "and the dataset's. If the reward works but the model never earns it, add an example to the prompt, use "
            "easier prompts, or train on solutions.",
            setting="reward_funcs",
            grave=is_essential and not has_other_signal and case.groups_seen >= _MIN_GROUPS_FOR_CONSTANT,
        )


def _ever_varied(case: Case, name: str) -> bool:
    means, stds = case.series.get(f"rewards/{name}/mean", {}), case.series.get(f"rewards/{name}/std")
    if stds is None:  # a batch has one rollout, or TRL is older than 0.17
        return len(set(means.values())) > 1 or 0 < len(means) < 3
    scale = max(map(abs, means.values()), default=0)
    return any(std > 1e-6 * scale for std in stds.values())


def check_swamping_reward(case: Case) -> Iterator[Finding]:
    """Find a reward that varies so much more than the correctness reward that it decides the advantages alone.

    A large reward may be the task's real score, so it is reported only while accuracy is low and neither reward
    improves. Advantages depend on the standard deviation within groups; where that was not recorded, the batch's is
    used. It is measured at the start of the run, before the model has learnt to earn the large reward.
    """
    accuracy = case.trend(case.accuracy_metric)
    if accuracy is None or not case.samples_prompts_evenly:
        return
    if accuracy.late > 0.8 or accuracy.gain > _CLEAR_ACCURACY_GAIN:
        return
    if case.settings.get("multi_objective_aggregation") == "normalize_then_sum":
        return
    stds = {}
    for name, weight in case.weights.items():
        metric = f"rewards/{name}/group_std"
        std = abs(weight) * (case.mean(metric if metric in case.series else f"rewards/{name}/std", 0, 0.2) or 0)
        if std > 0:  # this also excludes NaN
            stds[name] = std
    if case.correctness_reward not in stds:
        return
    largest = max(stds, key=stds.__getitem__)
    # A reward that is rarely earned also has a small standard deviation, which reweighting would not fix. So for the
    # correctness reward, use at least half its weight: the largest standard deviation that a 0-or-1 reward can have.
    ratio = stds[largest] / max(stds[case.correctness_reward], abs(case.weights[case.correctness_reward]) / 2)
    if ratio < _SWAMPING_RATIO:
        return
    has_fallen = _find_fall(case, f"rewards/{case.correctness_reward}/mean") is not None
    if not has_fallen and not is_format_reward(largest) and _has_significantly_risen(case, f"rewards/{largest}/mean"):
        return
    suggested_weights = {**case.weights, largest: float(f"{case.weights[largest] / ratio / 2:.2g}")}
    yield Finding(
        name="swamping-reward",
        evidence=f"After weighting, the reward {largest!r} varies far more than {case.correctness_reward!r} "
        f"(standard deviation {stds[largest]:.3g} against {stds[case.correctness_reward]:.3g}), so it dominates the "
        f"advantages. Accuracy went from {accuracy.early:.2f} to {accuracy.late:.2f}.",
        advice=f"If {case.correctness_reward!r} is what you want to improve, lower the weight of {largest!r} to about "
        f"{suggested_weights[largest]:g} in reward_weights.",
        setting="reward_weights",
        value=list(suggested_weights.values()) if case.metadata else None,  # a stock run's order is unknown
        grave=has_fallen,
    )


def check_flattened_groups(case: Case) -> Iterator[Finding]:
    """Find that the plugins' edits leave most groups with equal rewards, as when every wrong rollout is corrected."""
    if not case.metadata.get("plugins") or case.has_trait(LEARNS_WITHOUT_REWARDS):
        return
    fraction = case.recent_mean("flattened")
    if fraction and fraction >= _ZERO_VARIANCE_LIMIT:
        yield Finding(
            name="flattened-groups",
            evidence=f"After the plugins' edits, {fraction:.0%} of the groups had equal rewards "
            f"{case.in_recent_steps}, although the model did not always solve their prompts. Such groups give no "
            "gradient.",
            advice="Configure the plugins to leave some wrong rollouts in each group. Correct rollouts get an "
            "advantage only by comparison with wrong ones.",
            setting="plugins",
            value=[],
            grave=case.is_significantly_above(fraction, _GRAVE_ZERO_VARIANCE_LIMIT),
        )


def check_zero_variance_groups(case: Case) -> Iterator[Finding]:
    """Find that most groups have equal rewards, and say whether they are all wrong or all right if the run shows it."""
    if case.has_trait(LEARNS_WITHOUT_REWARDS) or case.has_trait(LEARNS_FROM_SINGLE_ROWS):
        return
    wrong, right = case.recent_mean("all_wrong"), case.recent_mean("all_right")
    if wrong is not None and right is not None:
        zero_variance, at_first = wrong + right, case.mean("all_right", 0, 0.1)
        observed = f"{wrong:.0%} of the groups were all wrong and {right:.0%} all right"
        accuracy: float | None = right / zero_variance if zero_variance else None
    else:
        metric = _zero_variance_metric(case)
        zero_variance, at_first = case.recent_mean(metric) or 0, case.mean(metric, 0, 0.1)
        accuracy = case.recent_mean(case.accuracy_metric)
        observed = f"{zero_variance:.0%} of the groups had equal rewards"
        observed += "" if accuracy is None else f", at a mean of {accuracy:.2f} for {case.correctness_reward!r}"
    if zero_variance < _ZERO_VARIANCE_LIMIT:
        return
    evidence = f"{observed} {case.in_recent_steps}. Such groups give no gradient."
    is_significant = case.is_significantly_above(zero_variance, _GRAVE_ZERO_VARIANCE_LIMIT)
    # If the run has both kinds, the rarer one is reported too when it is common enough: prompts that are too hard
    # can hide among prompts that are too easy.
    is_mostly_right = accuracy is not None and accuracy >= 0.5
    if not is_mostly_right or (wrong or 0) >= _ZERO_VARIANCE_LIMIT / 2:
        size, batch_size = case.settings.get("num_generations"), case.settings.get("generation_batch_size")
        advice = "Raise num_generations, so that more groups include a better completion, or add easier prompts."
        setting, value = "num_generations", 2 * size if size and batch_size and batch_size % (2 * size) == 0 else None
        if has_no_reward_signal(case):
            setting, value = "dataset_name", None
            advice = (
                "Read some completions (log_completions), and check that the reward recognises a correct one. If none "
                "is correct, more sampling will not help. Use a plugin that trains on solutions, add an example to "
                "the prompt, or use easier prompts."
            )
        yield Finding(
            name="flat-groups" if accuracy is None else "all-wrong",
            evidence=evidence,
            advice=advice,
            setting=setting,
            value=value,
            grave=is_significant and accuracy is not None and accuracy < 1 - _GRAVE_ZERO_VARIANCE_LIMIT,
        )
    if is_mostly_right or (right or 0) >= _ZERO_VARIANCE_LIMIT / 2:
        # It is not grave if the model got here by learning the task.
        was_always_right = min(accuracy or 0, at_first or 0) > _GRAVE_ZERO_VARIANCE_LIMIT
        yield Finding(
            name="all-right",
            evidence=evidence,
            advice="The model learns nothing from prompts that it always solves. Use harder prompts (dataset_name).",
            setting="dataset_name",
            grave=is_significant and was_always_right,
        )


def has_no_reward_signal(case: Case) -> bool:
    """Return whether almost every group has equal rewards, so that choosing or weighting groups cannot help."""
    return (case.recent_mean(_zero_variance_metric(case)) or 0) >= _NO_SIGNAL_LIMIT


def _zero_variance_metric(case: Case) -> str:
    """Return the name of the run's best metric for the fraction of zero-variance groups."""
    return next((name for name in ("flat_trained", "flat_steps") if name in case.series), "frac_reward_zero_std")


def check_reward_trade_off(case: Case) -> Iterator[Finding]:
    """Find that the correctness reward fell while another rose, as when a length penalty pays for giving up."""
    task_rewards = [name for name in case.weights if not is_format_reward(name)]
    for name in [case.correctness_reward] if case.correctness_reward else task_rewards:
        if (fall := _find_fall(case, f"rewards/{name}/mean")) is None:
            continue
        for other, weight in case.weights.items():
            metric = f"rewards/{other}/mean"
            if other == name or weight == 0 or case.trend(metric) is None:
                continue
            before, after = (_measure_window(case, metric, window.start, window.end) for window in fall)
            gain = before.mean - after.mean if weight < 0 else after.mean - before.mean
            if case.std_metric(metric) == "reward_std":  # the total's, which says nothing of this reward's scale
                needed = case.noise_margin(metric, 0, before.steps, after.steps)
            else:
                needed = _CLEAR_REWARD_CHANGE * before.std
            if gain > max(needed, 1e-6):
                yield Finding(
                    name="reward-hacking",
                    evidence=f"The reward {name!r} fell from {fall[0]} to {fall[1]}, while {other!r} went from "
                    f"{before.mean:.3g} to {after.mean:.3g}. The model is giving up the first for the second.",
                    advice=f"Give {other!r} only to correct completions, or lower its weight in reward_weights.",
                    setting="reward_weights",
                    value=list({**case.weights, other: 0}.values()) if case.metadata else None,
                    grave=fall[1].mean < fall[0].mean / 2,
                )
                return


def check_falling_reward(case: Case) -> Iterator[Finding]:
    """Find a fall in the total reward, or in the correctness reward, whose fall the total can hide."""
    metrics = {"The mean reward": "reward"}
    if case.correctness_reward and not any(check_reward_trade_off(case)):
        metrics[f"The mean of {case.correctness_reward!r}"] = f"rewards/{case.correctness_reward}/mean"
    for label, metric in metrics.items():
        if fall := _find_fall(case, metric):
            yield Finding(
                name="falling-reward",
                evidence=f"{label} fell from {fall[0]} to {fall[1]}.",
                advice="Lower learning_rate, and resume from a checkpoint before the fall.",
                setting="learning_rate",
                value=case.suggested_learning_rate,
                grave=True,
            )
            return


def check_held_out_gain(case: Case) -> Iterator[Finding]:
    """Find that the training reward rose but the held-out score did not, which is reward hacking or overfitting."""
    reward, accuracy = case.trend("reward"), case.trend(case.accuracy_metric)
    metric = next((name for name in _held_out_metrics(case) if len(case.series.get(name, ())) > 1), None)
    if reward is None or metric is None or not case.samples_prompts_evenly or any(check_reward_trade_off(case)):
        return
    scores = case.series[metric]
    if max(scores) < 0.8 * case.step:  # the last evaluation is out of date
        return
    before, after = scores[min(scores)], scores[max(scores)]
    if min(scores) > 0.2 * case.step:  # the first evaluation came too late to see an early gain
        return
    has_learnt_prompts = accuracy is not None and accuracy.gain > _CLEAR_ACCURACY_GAIN
    has_risen = reward.gain > _CLEAR_REWARD_CHANGE * (case.mean("reward_std", 0, 0.1) or math.inf)
    expected = max(accuracy.gain if accuracy else 0, _CLEAR_ACCURACY_GAIN) if metric != "eval_reward" else reward.gain
    if not (has_learnt_prompts or has_risen) or after - before > expected / 3:
        return
    evidence = (
        f"The training reward rose from {reward.early:.3g} to {reward.late:.3g}, while {metric} went from "
        f"{before:.3g} to {after:.3g}."
    )
    is_significant = _has_significantly_risen(case, "reward") and after - before + _held_out_margin(case) < expected / 2
    if accuracy is not None and not has_learnt_prompts and len(case.weights) > 1:
        correctness_only = [weight if name == case.correctness_reward else 0 for name, weight in case.weights.items()]
        yield Finding(
            name="reward-hacking",
            evidence=f"{evidence} Training accuracy went from {accuracy.early:.2f} to {accuracy.late:.2f}.",
            advice=f"The gain comes from rewards other than {case.correctness_reward!r}. Check that they cannot be "
            "earned by a bad completion, or lower their reward_weights.",
            setting="reward_weights",
            value=correctness_only if case.metadata else None,
            grave=is_significant and after < before,  # otherwise it may just be learning a format first
        )
    else:
        yield Finding(
            name="overfitting",
            evidence=evidence,
            advice="The model may be memorising the training prompts, or exploiting a flaw in the reward. Use more "
            "prompts (dataset_name), and read some completions.",
            setting="dataset_name",
            grave=is_significant,
        )


def _held_out_metrics(case: Case) -> list[str]:
    """Return the held-out metrics that can track the correctness reward, best first.

    For a graded reward, its mean comes before pass@1, which may stay at 0.
    """
    name = case.correctness_reward
    if case.accuracy_metric == "correct":
        return ["held_out/pass@1", f"eval_rewards/{name}/mean"]
    if case.accuracy_metric:
        return [f"held_out/rewards/{name}", "held_out/pass@1", f"eval_rewards/{name}/mean"]
    return ["eval_reward"]


def _held_out_margin(case: Case) -> float:
    """Return half the width of the last held-out pass@1 interval, or infinity: TRL's own evaluation has no interval."""
    interval = case.evals[-1]["overall"].get("pass@1") if case.evals else None
    return (interval["high"] - interval["low"]) / 2 if interval else math.inf


class _Window(NamedTuple):
    """A reward's mean and standard deviation over the steps after `start`, up to and including `end`."""

    start: int
    end: int
    mean: float
    std: float

    @property
    def steps(self) -> int:
        return self.end - self.start

    def __str__(self) -> str:
        steps = f"steps {self.start + 1} to {self.end}" if self.steps > 1 else f"step {self.end}"
        return f"{self.mean:.3g} in {steps}"


def _measure_window(case: Case, metric: str, start: int, end: int) -> _Window:
    last = max(case.series[metric])
    mean, std = (case.mean(name, start / last, end / last) or 0 for name in (metric, case.std_metric(metric)))
    return _Window(start, end, mean, std)


def _find_fall(case: Case, metric: str) -> tuple[_Window, _Window] | None:
    """Return the windows before and after a significant fall of the reward, or None. The second ends with the run.

    A collapse can come in the first steps or in the last. So windows at both ends of the run are tried at a fifth of
    its length, at half of that, and so on.
    """
    if case.trend(metric) is None or not case.samples_prompts_evenly:
        return None
    last = max(case.series[metric])
    fifth = last // 5
    sizes = [fifth >> halvings for halvings in range(fifth.bit_length())]
    first = [
        _measure_window(case, metric, 0, size) for size in [*sizes, min(case.series[metric])] if 0 < size <= last / 2
    ]
    middle = [_measure_window(case, metric, part * fifth, (part + 1) * fifth) for part in (1, 2, 3)]
    significance = {}
    for size in (size for size in sizes if size >= min(_MIN_FALL_STEPS, fifth)):
        after = _measure_window(case, metric, last - size, last)
        for before in (*first, *middle, _measure_window(case, metric, after.start - fifth, after.start)):
            if _is_clear_fall(case, before, after):
                margin = case.noise_margin(metric, max(before.std, after.std), before.steps, after.steps)
                significance[before, after] = (before.mean - after.mean) / max(margin, 1e-9)
    if significance and max(significance.values()) > 4 / 3:  # four standard errors, because many pairs were tried
        return max(significance, key=significance.__getitem__)
    after = _measure_window(case, metric, last // 2, last)
    return next(((before, after) for before in first if _has_collapsed_early(case, metric, before, after)), None)


def _is_clear_fall(case: Case, before: _Window, after: _Window) -> bool:
    """Return whether the reward lost half a standard deviation or, over many groups, three quarters of its value."""
    groups = min(before.steps, after.steps) * case.groups_per_step
    if groups >= 4 * _MIN_WINDOW_GROUPS and 0 <= after.mean < before.mean / 4:
        return True
    std = math.hypot(before.std, after.std) / math.sqrt(2)
    return groups >= _MIN_WINDOW_GROUPS and before.mean - after.mean > max(_CLEAR_REWARD_CHANGE * std, 1e-4)


def _has_collapsed_early(case: Case, metric: str, before: _Window, after: _Window) -> bool:
    """Return whether nine tenths of a reward were lost for good after the first steps, which are too few for a test."""
    if after.steps * case.groups_per_step < _MIN_WINDOW_GROUPS or after.mean >= min(before.mean, before.mean / 10):
        return False
    truncated = "completions/clipped_ratio"
    if (case.mean(truncated, 0.8) or 0) - (case.mean(truncated, 0, before.end / after.end) or 0) > 0.3:
        return before.mean - after.mean > before.std / 4  # the model has also stopped ending its completions
    # The first steps must have had two groups' worth of correct answers, so that they were not one lucky group.
    accuracy = min(before.mean, (before.mean / before.std) ** 2 if before.std else 1, 1)
    return after.mean >= 0 and accuracy * before.steps * case.groups_per_step >= 2


def _has_significantly_risen(case: Case, metric: str) -> bool:
    trend, std = case.trend(metric), case.mean(case.std_metric(metric)) or math.inf
    return trend is not None and trend.gain > case.noise_margin(metric, std, case.step / 10, case.step / 5)
