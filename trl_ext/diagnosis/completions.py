"""Checks of what the policy writes: how long it is, how varied, and whether its tool calls work."""

from collections.abc import Iterator

from trl_ext.api.plugin_findings import Finding
from trl_ext.diagnosis.case import Case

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
