"""Checks of what the rewards teach.

Checks of whether the rewards go the right way, and whether a rise in training is a real gain.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from trl_ext.api.plugin import Finding
from trl_ext.diagnosis.case import Case, is_side_reward
from trl_ext.pipeline.requirements import LEARNS_FROM_SINGLE_ROWS, LEARNS_WITHOUT_REWARDS

_FLAT, _GRAVELY_FLAT = 0.6, 0.85
_SWAMPING = 10
_GROUPS_TO_BE_SURE = 50
_HOPELESS = 0.98
"""From this share of zero-variance groups on, more sampling finds next to nothing to learn from."""


def constant_rewards(case: Case) -> Iterator[Finding]:
    """A reward that is always won, or a penalty that is never given, is no problem beside a reward that varies."""
    if "completions/mean_length" not in case.series:  # nothing has been logged yet
        return
    weighted = [name for name, weight in case.weights.items() if weight]
    constant = [name for name in weighted if not _ever_varied(case, name)]
    for name in constant:
        mean = case.mean(f"rewards/{name}/mean")
        is_needed = name == case.correctness_reward or constant == weighted
        if mean is not None:
            is_met = mean > 0 or "penal" in name.lower() or "punish" in name.lower()
            if constant == weighted and name == case.correctness_reward and mean in (0, 1) and any(flat_groups(case)):
                continue  # all-wrong or all-right says this, with advice that fits
            if is_met and constant != weighted:
                continue
        did = "could score no completion" if mean is None else f"never varied within a batch (mean {mean:.3g})"
        is_waiting = case.has_trait(LEARNS_WITHOUT_REWARDS) or (case.is_guided and not case.metadata.get("finished"))
        yield Finding(
            name="constant-reward",
            evidence=f"The reward {name!r} {did} in {case.step} steps, so it teaches nothing.",
            advice="Read some completions (log_completions), and check that it finds their answers and the dataset's. "
            "If it is right and the model never earns it, give the model an example, easier prompts or solutions.",
            setting="reward_funcs",
            grave=is_needed and not is_waiting and case.groups_seen >= _GROUPS_TO_BE_SURE,
        )


def _ever_varied(case: Case, name: str) -> bool:
    means, spreads = case.series.get(f"rewards/{name}/mean", {}), case.series.get(f"rewards/{name}/std")
    if spreads is None:  # a batch has one rollout, or TRL is older than 0.17
        return len(set(means.values())) > 1 or 0 < len(means) < 3
    scale = max(map(abs, means.values()), default=0)
    return any(spread > 1e-6 * scale for spread in spreads.values())


def swamping_reward(case: Case) -> Iterator[Finding]:
    """A large reward may be the task's real score, so it counts only while accuracy is low and nothing gets better.

    Advantages come from the spread within groups. Where that was not recorded, the batch's stands in. It is taken
    from the start of the run, before the model has learnt to win the large reward.
    """
    accuracy = case.trend(case.accuracy)
    if accuracy is None or accuracy.late > 0.8 or accuracy.gain > CLEAR_GAIN or not case.draws_evenly:
        return
    if case.settings.get("multi_objective_aggregation") == "normalize_then_sum":
        return
    spreads = {}
    for name, weight in case.weights.items():
        metric = f"rewards/{name}/group_std"
        spread = abs(weight) * (case.mean(metric if metric in case.series else f"rewards/{name}/std", 0, 0.2) or 0)
        if spread > 0:  # and so not NaN
            spreads[name] = spread
    if case.correctness_reward not in spreads:
        return
    largest = max(spreads, key=spreads.__getitem__)
    # A reward that is seldom won has a small spread too, and no weight mends that. So its widest spread counts.
    ratio = spreads[largest] / max(spreads[case.correctness_reward], abs(case.weights[case.correctness_reward]) / 2)
    if ratio < _SWAMPING:
        return
    has_fallen = find_fall(case, f"rewards/{case.correctness_reward}/mean") is not None
    if not has_fallen and not is_side_reward(largest) and has_surely_risen(case, f"rewards/{largest}/mean"):
        return
    weights = {**case.weights, largest: float(f"{case.weights[largest] / ratio / 2:.2g}")}
    yield Finding(
        name="swamping-reward",
        evidence=f"With their weights, the reward {largest!r} varies far more than {case.correctness_reward!r} "
        f"({spreads[largest]:.3g} against {spreads[case.correctness_reward]:.3g}), so it decides the advantages almost alone. "
        f"Accuracy went from {accuracy.early:.2f} to {accuracy.late:.2f}.",
        advice=f"If {case.correctness_reward!r} is what you care for, give {largest!r} about {weights[largest]:g} in "
        "reward_weights.",
        setting="reward_weights",
        value=list(weights.values()) if case.metadata else None,  # a stock run does not show their order
        grave=has_fallen,
    )


def flattened_groups(case: Case) -> Iterator[Finding]:
    share = case.lately("flattened")
    if share and share >= _FLAT and case.metadata.get("plugins") and not case.has_trait(LEARNS_WITHOUT_REWARDS):
        yield Finding(
            name="flattened-groups",
            evidence=f"After the plugins' edits, {share:.0%} of the groups had equal rewards {case.in_recent_steps}, "
            "although the model did not always solve their prompts. Such groups give no gradient.",
            advice="Have the plugins leave some wrong rollouts in a group, to compare the right ones with.",
            setting="plugins",
            value=[],
            grave=case.is_surely_above(share, _GRAVELY_FLAT),
        )


def flat_groups(case: Case) -> Iterator[Finding]:
    if case.has_trait(LEARNS_WITHOUT_REWARDS) or case.has_trait(LEARNS_FROM_SINGLE_ROWS):
        return
    wrong, right = case.lately("all_wrong"), case.lately("all_right")
    if wrong is not None and right is not None:
        flat, at_first = wrong + right, case.mean("all_right", 0, 0.1)
        shares = f"{wrong:.0%} of the groups were all wrong and {right:.0%} all right"
        accuracy: float | None = right / flat if flat else None
    else:
        metric = _flat_metric(case)
        flat, at_first, accuracy = case.lately(metric) or 0, case.mean(metric, 0, 0.1), case.lately(case.accuracy)
        shares = f"{flat:.0%} of the groups had equal rewards"
        shares += "" if accuracy is None else f", at a mean of {accuracy:.2f} for {case.correctness_reward!r}"
    if flat < _FLAT:
        return
    evidence = f"{shares} {case.in_recent_steps}. Such groups give no gradient."
    is_sure = case.is_surely_above(flat, _GRAVELY_FLAT)
    # Where the run shows both kinds, the lesser counts too if it is large: hard prompts hide among those outgrown.
    is_mostly_right = accuracy is not None and accuracy >= 0.5
    if not is_mostly_right or (wrong or 0) >= _FLAT / 2:
        size, rows = case.settings.get("num_generations"), case.settings.get("generation_batch_size")
        advice = "Raise num_generations, so that more groups hold a better completion, or mix in easier prompts."
        setting, value = "num_generations", 2 * size if size and rows and rows % (2 * size) == 0 else None
        if is_hopeless(case):
            setting, value = "dataset_name", None
            advice = (
                "Read some completions (log_completions), and check that the reward can tell a right one. If none is "
                "right, more sampling will not help: add solutions with a plugin, an example, or easier prompts."
            )
        yield Finding(
            name="flat-groups" if accuracy is None else "all-wrong",
            evidence=evidence,
            advice=advice,
            setting=setting,
            value=value,
            grave=is_sure and accuracy is not None and accuracy < 1 - _GRAVELY_FLAT,
        )
    if is_mostly_right or (right or 0) >= _FLAT / 2:
        was_always_right = min(accuracy or 0, at_first or 0) > _GRAVELY_FLAT  # else it has just learnt
        yield Finding(
            name="all-right",
            evidence=evidence,
            advice="The model has outgrown the prompts that it always solves. Give it harder ones in dataset_name.",
            setting="dataset_name",
            grave=is_sure and was_always_right,
        )


def is_hopeless(case: Case) -> bool:
    """Whether hardly any group has unequal rewards, so that no way of choosing or weighting groups can help."""
    return (case.lately(_flat_metric(case)) or 0) >= _HOPELESS


def _flat_metric(case: Case) -> str:
    return next((name for name in ("flat_trained", "flat_steps") if name in case.series), "frac_reward_zero_std")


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
