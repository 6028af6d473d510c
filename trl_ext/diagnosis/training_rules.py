"""Checks of what the policy writes: how long it is, how varied, and whether its tool calls work.

Checks that the updates are sound, and that the policy which is trained is close to the one that sampled.

Checks that each plugin of the run earns its place. A finding comes with the name of the plugin that it is about.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import takewhile

from trl_ext.api.plugin import Finding
from trl_ext.diagnosis.case import Case
from trl_ext.pipeline.requirements import LEARNS_WITHOUT_REWARDS
from trl_ext.runs.folder import NOT_FINITE

_CUT_OFF, _GRAVELY_CUT_OFF = 0.2, 0.5
_FAILING, _GRAVELY_FAILING = 0.1, 0.5
_COLLAPSED, _GRAVELY_COLLAPSED = 0.35, 0.1
"""The share of its early entropy that is left."""
_GROWN = 1.5
"""Times an earlier length or entropy."""
_SOLVED = 0.8
"""From this accuracy on, a low entropy is the model knowing the answers."""
_NO_GAIN, _LARGE_GAIN = 0.05, 0.4
"""Of accuracy."""


def truncation(case: Case) -> Iterator[Finding]:
    cut, accuracy = case.lately("completions/clipped_ratio"), case.lately(case.accuracy)
    if cut is None or min(cut, case.mean("completions/clipped_ratio", 0.8) or 0) < _CUT_OFF:
        return
    lengths = case.series.get("completions/max_length") or case.series.get("completions/mean_length", {})
    limit = case.settings.get("max_completion_length") or round(max(lengths.values(), default=0))
    evidence = f"{cut:.0%} of the completions were cut off at {limit} tokens {case.in_recent_steps}."
    # Even if every finished completion is correct, so many of the others are too.
    correct_though_cut = ((accuracy or 0) - (1 - cut)) / cut
    is_harmful = False
    if case.settings.get("mask_truncated_completions"):
        evidence, is_harmful = f"{evidence} mask_truncated_completions leaves them out of the loss.", True
    elif correct_though_cut > 0.1:
        evidence += " Some still earn the reward, so the answer may come before the cut."
    elif accuracy == 0 and cut < 0.99:
        evidence += " Those that finished were all wrong too, so more room may not help."
    else:
        is_harmful = bool(case.weights) and case.gain_since(0, 0.1) < _LARGE_GAIN
    yield Finding(
        name="truncation",
        evidence=evidence,
        advice="Raise max_completion_length. If completions never end, check the chat template and the end token.",
        setting="max_completion_length",
        value=2 * limit or None,
        grave=is_harmful and not case.is_guided and case.is_surely_above(cut, _GRAVELY_CUT_OFF),
    )


def runaway_length(case: Case) -> Iterator[Finding]:
    """Longer completions that buy accuracy are what many runs are for."""
    length, accuracy = case.trend("completions/mean_length"), case.trend(case.accuracy)
    if length is None or length.late < _GROWN * length.early or not case.draws_evenly:
        return
    if case.gain_since(0, 0.1) > _NO_GAIN:
        return
    evidence = f"Completions grew from {length.early:.0f} to {length.late:.0f} tokens"
    evidence += "." if accuracy is None else f", while accuracy went from {accuracy.early:.2f} to {accuracy.late:.2f}."
    cut = case.trend("completions/clipped_ratio")
    is_masked = case.settings.get("mask_truncated_completions")
    yield Finding(
        name="runaway-length",
        evidence=evidence,
        advice="Turn mask_truncated_completions off: it lets a completion that never ends go unpunished."
        if is_masked
        else "Check that no reward pays for length, or add TRL's get_soft_overlong_punishment to reward_funcs.",
        setting="mask_truncated_completions" if is_masked else "reward_funcs",
        value=False if is_masked else None,
        grave=accuracy is not None and cut is not None and cut.gain > _CUT_OFF,
    )


def entropy_collapse(case: Case) -> Iterator[Finding]:
    """Entropy also falls as a model learns a task, so only a fall that has not bought accuracy counts."""
    entropy, accuracy = case.trend("entropy"), case.trend(case.accuracy)
    if entropy is None or entropy.late >= _COLLAPSED * entropy.early or (accuracy and accuracy.late >= _SOLVED):
        return
    if case.gain_since(0, 0.1) >= _LARGE_GAIN or case.gain_since(0.4, 0.6) >= _NO_GAIN:
        return
    evidence = f"Entropy fell from {entropy.early:.3g} to {entropy.late:.3g}"
    evidence += "." if accuracy is None else f", while accuracy went from {accuracy.early:.2f} to {accuracy.late:.2f}."
    # Where accuracy was lost, something drove the model away from right answers, and the entropy only shows it.
    has_stalled = accuracy is not None and accuracy.late >= accuracy.early / 2
    yield Finding(
        name="entropy-collapse",
        evidence=f"{evidence} The model has stopped trying other answers.",
        advice="Pay for entropy with entropy_coef, or lower learning_rate.",
        setting="entropy_coef",
        value=float(f"{max(3 * (case.settings.get('entropy_coef') or 0), 0.01):.2g}"),
        grave=has_stalled and not case.is_guided and entropy.late < _GRAVELY_COLLAPSED * entropy.early,
    )


def entropy_explosion(case: Case) -> Iterator[Finding]:
    entropy, reward = case.trend("entropy"), case.trend("reward")
    if entropy is None:
        return
    lowest = min(case.mean("entropy", tenth / 10, (tenth + 1) / 10) or 0 for tenth in range(8))
    if entropy.late < max(_GROWN * lowest, lowest + 0.5):
        return
    evidence = f"Entropy rose from {lowest:.3g} to {entropy.late:.3g}"
    evidence += "." if reward is None else f", while the reward went from {reward.early:.3g} to {reward.late:.3g}."
    bonus = case.settings.get("entropy_coef")
    yield Finding(
        name="entropy-explosion",
        evidence=evidence,
        advice="Lower entropy_coef." if bonus else "Lower learning_rate, and any option that raises entropy.",
        setting="entropy_coef" if bonus else "learning_rate",
        value=float(f"{bonus / 10:.2g}") if bonus else case.lower_learning_rate,
        grave=reward is not None and reward.gain < 0,
    )


def failing_tools(case: Case) -> Iterator[Finding]:
    calls, failing = case.mean("tools/call_frequency"), case.lately("tools/failure_frequency")
    if calls == 0:
        yield Finding(
            name="unused-tools",
            evidence=f"The model made 0 tool calls in {case.step} steps.",
            advice="Check that its chat template shows the tools, and ask for them in the prompts or system_prompt.",
            setting="system_prompt",
        )
    elif failing is not None and failing >= _FAILING:
        yield Finding(
            name="failing-tools",
            evidence=f"{failing:.0%} of the tool calls failed {case.in_recent_steps}.",
            advice="Read the errors in the report's episodes, or with log_completions. Mend the tools or their "
            "docstrings, or raise tool_timeout if calls are late.",
            setting="tools",
            grave=case.is_surely_above(failing, _GRAVELY_FAILING),
        )


_CLIPPED = {"token": (0.05, 0.15), "sequence": (0.3, 0.6)}
"""The shares from which clipping is heavy, and grave. The narrow range of a sequence's ratio clips far more."""
_GAP, _GRAVE_GAP = 0.05, 0.2
"""Between two log-probs of a token, in nats."""
_LOW_RATIO = 0.5
_HIGH_LEARNING_RATE = 1e-2
_HUGE_KL = 50
"""In nats for each token."""
_FP16_SETTLED = 20
"""In steps. Until then, fp16's loss scaler may be overflowing on purpose, in search of its scale."""


def high_learning_rate(case: Case) -> Iterator[Finding]:
    """Suspect a rate that Adam seldom survives. It is reported only as the cause of another grave finding."""
    has_updated = any(any(case.series.get(metric, {}).values()) for metric in ("grad_norm", "reward_std"))
    if case.learning_rate >= _HIGH_LEARNING_RATE and "adam" in case.settings.get("optim", "adam") and has_updated:
        yield Finding(
            name="high-learning-rate",
            evidence=f"The learning rate reached {case.learning_rate:.2g}, at which a few steps can ruin a model.",
            advice="Start again with a lower learning_rate. A pretrained model usually needs 1e-6 to 1e-5, or up to "
            "a hundred times that with LoRA.",
            setting="learning_rate",
            value=case.lower_learning_rate,
            grave=True,
        )


def non_finite_gradient(case: Case) -> Iterator[Finding]:
    finite = {step: False for step, norm in case.series.get("grad_norm", {}).items() if norm}  # 0 cannot overflow
    if steps := _lasting(finite | dict.fromkeys(case.series.get(NOT_FINITE, ()), True)):
        yield Finding(
            name="non-finite-gradient",
            evidence=f"The gradient norm or the loss was NaN or infinite {steps}. Such a step is skipped, or ruins "
            "the weights.",
            advice="Go back to a checkpoint before that. Use bf16 in place of fp16, check that no reward is infinite, "
            "and lower learning_rate.",
            setting="learning_rate",
            value=case.lower_learning_rate,
            grave=case.settings.get("fp16") is False or case.step > _FP16_SETTLED,
        )


def huge_kl(case: Case) -> Iterator[Finding]:
    """TRL's estimate of the KL grows exponentially with one token's log-ratio, so healthy runs have single spikes."""
    values = case.series.get("kl", {})
    if steps := _lasting({step: kl > _HUGE_KL for step, kl in values.items()}):
        yield Finding(
            name="huge-kl",
            evidence=f"The KL from the reference was over {_HUGE_KL} {steps}, and up to {max(values.values()):.3g}.",
            advice="Go back to a checkpoint before that, and lower learning_rate. If it was so from the first step, "
            "the reference is not the model that training began with.",
            setting="learning_rate",
            value=case.lower_learning_rate,
            grave=True,
        )


def _lasting(is_bad: Mapping[int, bool]) -> str | None:
    """Say when a problem was logged, if it holds in the last three logs, or in a third of the last fifth of them."""
    steps = sorted(is_bad)
    for recent, share in ((steps[-3:], 1), (steps[-max(len(steps) // 5, 3) :], 1 / 3)):
        if sum(is_bad[step] for step in recent) >= max(3, share * len(recent)):
            return f"in {sum(is_bad.values())} of {len(steps)} logs, first at step {min(filter(is_bad.get, steps))}"
    return None


def zero_gradient(case: Case) -> Iterator[Finding]:
    """A logged norm is that of one step, and it is rightly 0 if all of that step's groups had equal rewards."""
    norms = case.series.get("grad_norm", {})
    steps = list(takewhile(lambda step: norms[step] == 0, reversed(list(norms))))
    if math.prod(max(_chance_of_no_advantage(case, step), 0.1) for step in steps) < 2e-3:
        yield Finding(
            name="zero-gradient",
            evidence=f"The gradient norm has been 0 since step {steps[-1]}, although rewards differed within groups.",
            advice="Check that some weights are trainable (an adapter needs is_trainable=True), and that "
            "mask_truncated_completions or another mask leaves tokens in the loss.",
            setting="mask_truncated_completions",
            value=False if case.settings.get("mask_truncated_completions") else None,
            grave=True,
        )


def _chance_of_no_advantage(case: Case, step: int) -> float:
    if "live_rows" in case.series and (rows := case.settings.get("generation_batch_size")):
        return float(1 - case.series["live_rows"].get(step, 0) / rows)
    if "flat_steps" in case.series:  # it only shows whether some group of some step had unequal rewards
        return max(case.series["flat_steps"].get(step, 1), 0.7)
    return case.series.get("frac_reward_zero_std", {}).get(step, 1)


def heavy_clipping(case: Case) -> Iterator[Finding]:
    metric = "cispo_clip_ratio" if "cispo_clip_ratio" in case.series else "clip_ratio/region_mean"
    clipped, level = case.lately(metric), case.settings.get("importance_sampling_level")
    if clipped is None or clipped < _CLIPPED.get(level or "", _CLIPPED["token"])[0]:
        return
    is_reused = case.settings.get("num_iterations", 1) > 1
    yield Finding(
        name="heavy-clipping",
        evidence=f"{clipped:.0%} of the tokens were clipped {case.in_recent_steps}, so a batch moves the policy far.",
        advice="Take fewer steps on a batch (num_iterations, steps_per_generation), or lower learning_rate.",
        setting="num_iterations" if is_reused else "learning_rate",
        value=1 if is_reused else case.lower_learning_rate,
        grave=level in _CLIPPED and clipped > _CLIPPED[level][1] and case.trend(metric) is not None,
    )


def sampler_mismatch(case: Case) -> Iterator[Finding]:
    """Where only the trained rollouts were scored, the metrics' names end in `/trained`. They say the same here."""
    gap, ratio = (
        case.lately(name if name in case.series else f"{name}/trained")
        for name in ("sampling/sampling_logp_difference/mean", "sampling/importance_sampling_ratio/mean")
    )
    if gap is not None and gap >= _GAP:
        untruncated = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        changed = [key for key, plain in untruncated.items() if case.settings.get(key) not in (None, plain)]
        yield Finding(
            name="sampler-mismatch",
            evidence=f"vLLM's log-prob of a token differed from the trainer's by {gap:.3g} {case.in_recent_steps}.",
            advice=f"vLLM samples under {changed[0]}, and the trainer scores without it. Switch that off."
            if changed
            else "Give both the same model, dtype and quantisation, and check that new weights reach vLLM.",
            setting=changed[0] if changed else "dtype",
            value=untruncated[changed[0]] if changed else None,
            grave=gap >= _GRAVE_GAP,
        )
    elif ratio is not None and ratio < _LOW_RATIO:
        yield Finding(
            name="sampler-mismatch",
            evidence=f"The correction for vLLM weighted the loss by {ratio:.2g} on average {case.in_recent_steps}. "
            "Over a long completion small differences multiply, and most rows count for nothing.",
            advice="Correct each token by itself, with vllm_importance_sampling_mode.",
            setting="vllm_importance_sampling_mode",
            value="token_truncate",
            grave=ratio < _LOW_RATIO / 5,
        )


_COSTLY = 1 / 3
"""Of the run's time."""
_SHORTEST_TIMING = 10
"""In steps."""


def idle_plugins(case: Case) -> Iterator[tuple[str, Finding]]:
    """Some plugins wait for a buffer or an epoch, so the first half of a run is not held against them."""
    if not case.metadata.get("finished") and case.step < case.metadata.get("steps", 0) / 2:
        return
    for outcome in case.metadata.get("outcomes", ()):
        if outcome["idle_reason"]:
            evidence = f"{outcome['plugin']} had no effect in {case.step} steps: {outcome['idle_reason'].rstrip('.')}."
            advice = f"Change its options, which `trl-ext plugins {outcome['plugin']}` explains, or take it out."
            yield outcome["plugin"], Finding(name="idle-plugin", evidence=evidence, advice=advice, setting="plugins")


def costly_plugins(case: Case) -> Iterator[tuple[str, Finding]]:
    """One run has no baseline. It does show how many rows plain GRPO would have learnt from: those of mixed groups."""
    flat, rows = case.mean("frac_reward_zero_std"), case.mean("live_rows")
    if case.step < _SHORTEST_TIMING or flat is None or rows is None:
        return
    plain_rows = (1 - flat) * case.settings.get("generation_batch_size", 0)
    for outcome in case.metadata.get("outcomes", ()):
        name, share = outcome["plugin"], outcome["time_share"]
        if share < _COSTLY or LEARNS_WITHOUT_REWARDS in case.metadata.get("traits", {}).get(name, ()):
            continue
        slowdown = 1 / max(1 - share, 0.01)
        if rows < slowdown * plain_rows:
            finding = Finding(
                name="costly-plugin",
                evidence=f"{name} took {share:.0%} of the time, so a step is {slowdown:.1f} times as long. A batch had "
                f"{rows:.0f} rows with an advantage, where plain GRPO would have had about {plain_rows:.0f}.",
                advice="Unless it gains accuracy for each second, take it out of plugins.",
                setting="plugins",
            )
            yield name, finding
