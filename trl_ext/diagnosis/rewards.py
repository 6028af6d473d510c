"""Checks of what the rewards teach."""

from collections.abc import Iterator

from trl_ext.api.plugin_findings import Finding
from trl_ext.diagnosis.case import Case, is_side_reward
from trl_ext.diagnosis.reward_rules import CLEAR_GAIN, find_fall, has_surely_risen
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
