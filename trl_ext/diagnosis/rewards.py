"""Checks of what the rewards teach."""

import math
from collections.abc import Iterator

from trl_ext.diagnosis.case import Case, Trend
from trl_ext.engine.signals import SINGLE_ROWS, WITHOUT_REWARDS
from trl_ext.findings import Finding

_FLAT, _GRAVELY_FLAT = 0.6, 0.85
_SWAMPING = 10
_GROUPS_TO_BE_SURE = 50
_CLEAR_GAIN = 0.15
"""Of accuracy."""
_CLEAR_CHANGE = 0.5
"""Of a reward, in its standard deviations over a batch."""


def constant_rewards(case: Case) -> Iterator[Finding]:
    if "completions/mean_length" not in case.series:  # nothing has been logged yet
        return
    constant = [name for name, weight in case.weights.items() if weight and not _ever_varied(case, name)]
    for name in constant:
        mean = case.mean(f"rewards/{name}/mean")
        is_needed = name == case.decider or len(constant) == len(case.weights)
        is_needed = is_needed and not case.has_trait(WITHOUT_REWARDS)
        did = "could score no completion" if mean is None else f"never varied within a batch (mean {mean:.3g})"
        yield Finding(
            name="constant-reward",
            evidence=f"The reward {name!r} {did} in {case.step} steps, so it teaches nothing.",
            advice="Read some completions (log_completions), and check that it finds their answers and the dataset's. "
            "Then mend it or remove it in reward_funcs.",
            setting="reward_funcs",
            grave=is_needed and case.groups_seen >= _GROUPS_TO_BE_SURE,
        )


def _ever_varied(case: Case, name: str) -> bool:
    if case.settings.get("generation_batch_size") == 1:  # one row has no spread
        return len(set(case.series.get(f"rewards/{name}/mean", {}).values())) > 1
    scale = max(map(abs, case.series.get(f"rewards/{name}/mean", {}).values()), default=0)
    return any(spread > 1e-6 * scale for spread in case.series.get(f"rewards/{name}/std", {}).values())


def swamping_reward(case: Case) -> Iterator[Finding]:
    """Advantages come from the spread within groups. Where that was not recorded, the batch's stands in."""
    if case.settings.get("multi_objective_aggregation") == "normalize_then_sum":
        return
    spreads = {}
    for name, weight in case.weights.items():
        metric = f"rewards/{name}/group_std"
        spread = abs(weight) * (case.mean(metric if metric in case.series else f"rewards/{name}/std") or 0)
        if spread > 0:  # and so not NaN
            spreads[name] = spread
    if len(spreads) < 2:
        return
    largest, second = sorted(spreads, key=spreads.__getitem__, reverse=True)[:2]
    swamped = case.decider if case.decider in spreads and case.decider != largest else second
    ratio = spreads[largest] / spreads[swamped]
    if ratio < _SWAMPING:
        return
    weights = {**case.weights, largest: float(f"{case.weights[largest] / ratio:.2g}")}
    # A reward that is seldom won has a small spread too, and no weight mends that.
    is_by_scale = spreads[largest] > abs(case.weights[swamped])
    yield Finding(
        name="swamping-reward",
        evidence=f"With their weights, the reward {largest!r} varies {ratio:.0f} times as much as {swamped!r} "
        f"({spreads[largest]:.3g} against {spreads[swamped]:.3g}), so it decides the advantages almost alone.",
        advice=f"Unless that is meant, give {largest!r} about {weights[largest]:g} in reward_weights.",
        setting="reward_weights",
        value=list(weights.values()) if case.about else None,  # a stock run does not show their order
        grave=largest != case.decider and is_by_scale and case.groups_seen >= _GROUPS_TO_BE_SURE,
    )


def flat_groups(case: Case) -> Iterator[Finding]:
    if case.has_trait(WITHOUT_REWARDS) or case.has_trait(SINGLE_ROWS):
        return
    wrong, right = case.lately("all_wrong"), case.lately("all_right")
    if wrong is not None and right is not None:
        flat, at_first = wrong + right, case.mean("all_right", 0, 0.1)
        shares = f"{wrong:.0%} of the groups trained on were all wrong and {right:.0%} all right"
        accuracy: float | None = right / flat if flat else None
    else:
        metric = "flat_trained" if "flat_trained" in case.series else "frac_reward_zero_std"
        flat, at_first, accuracy = case.lately(metric) or 0, case.mean(metric, 0, 0.1), case.lately(case.accuracy)
        shares = f"{flat:.0%} of the groups had equal rewards"
        shares += "" if accuracy is None else f", at a mean of {accuracy:.2f} for {case.decider!r}"
    if flat < _FLAT:
        return
    evidence = f"{shares} {case.in_recent_steps}. Such groups give no gradient."
    is_sure = case.is_surely_above(flat, _GRAVELY_FLAT)
    # Where the run shows both kinds, the lesser counts too if it is large: hard prompts hide among those outgrown.
    is_mostly_right = accuracy is not None and accuracy >= 0.5
    if not is_mostly_right or (wrong or 0) >= _FLAT / 2:
        size, rows = case.settings.get("num_generations"), case.settings.get("generation_batch_size")
        yield Finding(
            name="flat-groups" if accuracy is None else "all-wrong",
            evidence=evidence,
            advice="Raise num_generations, so that more groups hold a better completion, or mix in easier prompts.",
            setting="num_generations",
            value=2 * size if size and rows and rows % (2 * size) == 0 else None,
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


def falling_reward(case: Case) -> Iterator[Finding]:
    """Of the total; and of a deciding reward that is only measured, as beside a teacher, since the total lacks it."""
    if not case.draws_evenly or case.groups_seen < 2 * _GROUPS_TO_BE_SURE:
        return
    watched = {"The mean reward": ("reward", "reward_std")}
    if case.decider and case.weights.get(case.decider) == 0:
        watched[f"The mean of {case.decider!r}"] = (f"rewards/{case.decider}/mean", f"rewards/{case.decider}/std")
    for words, metrics in watched.items():
        if fall := _sure_fall(case, *metrics):
            yield Finding(
                name="falling-reward",
                evidence=f"{words} has fallen from {fall.early:.3g} to {fall.late:.3g}.",
                advice="Lower learning_rate, and go on from a checkpoint before the fall.",
                setting="learning_rate",
                value=case.lower_learning_rate,
                grave=True,
            )
            return


def _sure_fall(case: Case, mean: str, std: str) -> Trend | None:
    """A reward at its best and lately, if luck cannot explain the fall. The arguments name its metrics."""
    trend, spreads = case.trend(mean), case.trend(std)
    if trend is None or spreads is None:
        return None
    fifths = [(start / 5, (start + 1) / 5) for start in range(4)]
    best, window = max((case.mean(mean, *window) or 0, window) for window in [(0, 0.1), *fifths])
    spread = math.hypot(case.mean(std, *window) or 0, spreads.late) / math.sqrt(2)
    if spread > 0 and best - trend.late > max(_CLEAR_CHANGE * spread, case.luck_in_trend(mean, spread)):
        return Trend(best, trend.late)
    return None


def reward_without_accuracy(case: Case) -> Iterator[Finding]:
    """The training reward rises, and the held-out score does not."""
    reward, accuracy = case.trend("reward"), case.trend(case.accuracy)
    metric = next((name for name in _held_out_metrics(case) if len(case.series.get(name, ())) > 1), None)
    if reward is None or metric is None or not case.draws_evenly:
        return
    scores = case.series[metric]
    if max(scores) < 0.8 * case.step:  # the last evaluation is out of date
        return
    before, after = scores[min(scores)], scores[max(scores)]
    if min(scores) > 0.2 * case.step:  # it would miss the early gain
        return
    has_learnt_prompts = accuracy is not None and accuracy.gain > _CLEAR_GAIN
    has_risen = reward.gain > _CLEAR_CHANGE * (case.mean("reward_std", 0, 0.1) or math.inf)
    expected = max(accuracy.gain if accuracy else 0, _CLEAR_GAIN) if metric != "eval_reward" else reward.gain
    if not (has_learnt_prompts or has_risen) or after - before > expected / 3:
        return
    evidence = (
        f"The training reward rose from {reward.early:.3g} to {reward.late:.3g}, while {metric} went from "
        f"{before:.3g} to {after:.3g}."
    )
    spread = case.mean("reward_std") or math.inf
    has_surely_risen = reward.gain > case.luck_in_trend("reward", spread)
    is_sure = has_surely_risen and after - before + _margin(case) < expected / 2
    if accuracy is not None and not has_learnt_prompts and len(case.weights) > 1:
        yield Finding(
            name="reward-hacking",
            evidence=f"{evidence} Training accuracy went from {accuracy.early:.2f} to {accuracy.late:.2f}.",
            advice=f"It is earning other rewards than {case.decider!r}. Mend them, or lower their reward_weights.",
            setting="reward_weights",
            value=[w if name == case.decider else 0 for name, w in case.weights.items()] if case.about else None,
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
        return ["held_out/pass@1", f"eval_rewards/{case.decider}/mean"]
    if case.accuracy:
        return [f"held_out/rewards/{case.decider}", "held_out/pass@1", f"eval_rewards/{case.decider}/mean"]
    return ["eval_reward"]


def _margin(case: Case) -> float:
    """Half the width of the last held-out interval. TRL's own evaluation has none."""
    interval = case.evals[-1]["overall"].get("pass@1") if case.evals else None
    return (interval["high"] - interval["low"]) / 2 if interval else math.inf
