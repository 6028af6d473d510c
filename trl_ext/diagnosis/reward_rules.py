"""Checks of whether the rewards go the right way, and whether a rise in training is a real gain."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from trl_ext.api.plugin_findings import Finding
from trl_ext.diagnosis.case import Case, is_side_reward

CLEAR_GAIN = 0.15
"""Of accuracy."""
_CLEAR_CHANGE = 0.5
"""Of a reward, in its standard deviations over a batch."""
_SHORTEST_FALL = 5
"""In steps."""
_FEW_GROUPS = 12
"""Fewer than these may well be all hard prompts, or all easy ones."""


class Stretch(NamedTuple):
    """A reward in the steps after `start`, up to `end`."""

    start: int
    end: int
    mean: float
    spread: float

    @property
    def steps(self) -> int:
        return self.end - self.start

    def __str__(self) -> str:
        steps = f"steps {self.start + 1} to {self.end}" if self.steps > 1 else f"step {self.end}"
        return f"{self.mean:.3g} in {steps}"


def _stretch(case: Case, metric: str, start: int, end: int) -> Stretch:
    last = max(case.series[metric])
    mean, spread = (case.mean(name, start / last, end / last) or 0 for name in (metric, case.spread_of(metric)))
    return Stretch(start, end, mean, spread)


def find_fall(case: Case, metric: str) -> tuple[Stretch, Stretch] | None:
    """Return a reward before a fall and at the end of the run, if luck cannot explain the fall.

    A collapse may come in the first steps or in the last, so the stretches at both ends are halved again and again.
    """
    if case.trend(metric) is None or not case.draws_evenly:
        return None
    last = max(case.series[metric])
    fifth = last // 5
    sizes = [fifth >> halvings for halvings in range(fifth.bit_length())]
    first = [_stretch(case, metric, 0, size) for size in [*sizes, min(case.series[metric])] if 0 < size <= last / 2]
    middle = [_stretch(case, metric, part * fifth, (part + 1) * fifth) for part in (1, 2, 3)]
    sureness = {}
    for size in (size for size in sizes if size >= min(_SHORTEST_FALL, fifth)):
        after = _stretch(case, metric, last - size, last)
        for before in (*first, *middle, _stretch(case, metric, after.start - fifth, after.start)):
            if _is_clear_fall(case, before, after):
                luck = case.luck(metric, max(before.spread, after.spread), before.steps, after.steps)
                sureness[before, after] = (before.mean - after.mean) / max(luck, 1e-9)
    if sureness and max(sureness.values()) > 4 / 3:  # four standard errors, since this is the surest of many pairs
        return max(sureness, key=sureness.__getitem__)
    after = _stretch(case, metric, last // 2, last)
    return next(((before, after) for before in first if _has_died(case, metric, before, after)), None)


def _is_clear_fall(case: Case, before: Stretch, after: Stretch) -> bool:
    """Whether the reward lost half a standard deviation, or, where it was low already, most of what it had."""
    groups = min(before.steps, after.steps) * case.groups_per_step
    if groups >= 4 * _FEW_GROUPS and 0 <= after.mean < before.mean / 4:
        return True
    spread = math.hypot(before.spread, after.spread) / math.sqrt(2)
    return groups >= _FEW_GROUPS and before.mean - after.mean > max(_CLEAR_CHANGE * spread, 1e-4)


def _has_died(case: Case, metric: str, before: Stretch, after: Stretch) -> bool:
    """Whether a reward was lost for good after the first steps, which are too few for a test of their mean."""
    if after.steps * case.groups_per_step < _FEW_GROUPS or after.mean >= min(before.mean, before.mean / 10):
        return False
    cut = "completions/clipped_ratio"
    if (case.mean(cut, 0.8) or 0) - (case.mean(cut, 0, before.end / after.end) or 0) > 0.3:
        return before.mean - after.mean > before.spread / 4  # the model has also stopped ending its completions
    # It must have had two groups' worth of right answers to lose, and not one lucky group.
    share = min(before.mean, (before.mean / before.spread) ** 2 if before.spread else 1, 1)
    return after.mean >= 0 and share * before.steps * case.groups_per_step >= 2


def has_surely_risen(case: Case, metric: str) -> bool:
    trend, spread = case.trend(metric), case.mean(case.spread_of(metric)) or math.inf
    return trend is not None and trend.gain > case.luck(metric, spread, case.step / 10, case.step / 5)


def traded_accuracy(case: Case) -> Iterator[Finding]:
    """The task's reward has fallen while another has risen, as when a length penalty pays for giving up."""
    for name in (
        [case.correctness_reward]
        if case.correctness_reward
        else [name for name in case.weights if not is_side_reward(name)]
    ):
        if (fall := find_fall(case, f"rewards/{name}/mean")) is None:
            continue
        for other, weight in case.weights.items():
            metric = f"rewards/{other}/mean"
            if other == name or weight == 0 or case.trend(metric) is None:
                continue
            before, after = (_stretch(case, metric, stretch.start, stretch.end) for stretch in fall)
            gain = before.mean - after.mean if weight < 0 else after.mean - before.mean
            if case.spread_of(metric) == "reward_std":  # which says nothing of this reward's scale
                needed = case.luck(metric, 0, before.steps, after.steps)
            else:
                needed = _CLEAR_CHANGE * before.spread
            if gain > max(needed, 1e-6):
                yield Finding(
                    name="reward-hacking",
                    evidence=f"The reward {name!r} fell from {fall[0]} to {fall[1]}, while {other!r} went from "
                    f"{before.mean:.3g} to {after.mean:.3g}. The model is giving up the first for the second.",
                    advice=f"Give {other!r} only to correct completions, or lower it in reward_weights.",
                    setting="reward_weights",
                    value=list({**case.weights, other: 0}.values()) if case.metadata else None,
                    grave=fall[1].mean < fall[0].mean / 2,
                )
                return


def falling_reward(case: Case) -> Iterator[Finding]:
    """Watch the total, and the deciding reward too, whose fall the other rewards or a weight of 0 may hide."""
    watched = {"The mean reward": "reward"}
    if case.correctness_reward and not any(traded_accuracy(case)):
        watched[f"The mean of {case.correctness_reward!r}"] = f"rewards/{case.correctness_reward}/mean"
    for words, metric in watched.items():
        if fall := find_fall(case, metric):
            yield Finding(
                name="falling-reward",
                evidence=f"{words} fell from {fall[0]} to {fall[1]}.",
                advice="Lower learning_rate, and go on from a checkpoint before the fall.",
                setting="learning_rate",
                value=case.lower_learning_rate,
                grave=True,
            )
            return


def reward_without_accuracy(case: Case) -> Iterator[Finding]:
    """The training reward rises, and the held-out score does not."""
    reward, accuracy = case.trend("reward"), case.trend(case.accuracy)
    metric = next((name for name in _held_out_metrics(case) if len(case.series.get(name, ())) > 1), None)
    if reward is None or metric is None or not case.draws_evenly or any(traded_accuracy(case)):
        return
    scores = case.series[metric]
    if max(scores) < 0.8 * case.step:  # the last evaluation is out of date
        return
    before, after = scores[min(scores)], scores[max(scores)]
    if min(scores) > 0.2 * case.step:  # it would miss the early gain
        return
    has_learnt_prompts = accuracy is not None and accuracy.gain > CLEAR_GAIN
    has_risen = reward.gain > _CLEAR_CHANGE * (case.mean("reward_std", 0, 0.1) or math.inf)
    expected = max(accuracy.gain if accuracy else 0, CLEAR_GAIN) if metric != "eval_reward" else reward.gain
    if not (has_learnt_prompts or has_risen) or after - before > expected / 3:
        return
    evidence = (
        f"The training reward rose from {reward.early:.3g} to {reward.late:.3g}, while {metric} went from "
        f"{before:.3g} to {after:.3g}."
    )
    is_sure = has_surely_risen(case, "reward") and after - before + _margin(case) < expected / 2
    if accuracy is not None and not has_learnt_prompts and len(case.weights) > 1:
        yield Finding(
            name="reward-hacking",
            evidence=f"{evidence} Training accuracy went from {accuracy.early:.2f} to {accuracy.late:.2f}.",
            advice=f"It is earning other rewards than {case.correctness_reward!r}. Mend them, or lower their reward_weights.",
            setting="reward_weights",
            value=[w if name == case.correctness_reward else 0 for name, w in case.weights.items()]
            if case.metadata
            else None,
            grave=is_sure and after < before,  # or it may be learning a format first
        )
    else:
        yield Finding(
            name="overfitting",
            evidence=evidence,
            advice="The model is learning its prompts, or a gap in the reward. Give it more prompts in dataset_name, "
            "and read some completions.",
            setting="dataset_name",
            grave=is_sure,
        )


def _held_out_metrics(case: Case) -> list[str]:
    """The deciding reward's held-out scores, best first. Under a graded one, pass@1 may stay at 0."""
    if case.accuracy == "correct":
        return ["held_out/pass@1", f"eval_rewards/{case.correctness_reward}/mean"]
    if case.accuracy:
        return [
            f"held_out/rewards/{case.correctness_reward}",
            "held_out/pass@1",
            f"eval_rewards/{case.correctness_reward}/mean",
        ]
    return ["eval_reward"]


def _margin(case: Case) -> float:
    """Half the width of the last held-out interval. TRL's own evaluation has none."""
    interval = case.evals[-1]["overall"].get("pass@1") if case.evals else None
    return (interval["high"] - interval["low"]) / 2 if interval else math.inf
