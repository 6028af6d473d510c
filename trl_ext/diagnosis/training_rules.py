"""Checks that the updates are sound, and that the policy which is trained is close to the one that sampled."""

import math
from collections.abc import Iterator, Mapping
from itertools import takewhile

from trl_ext.api.plugin_findings import Finding
from trl_ext.diagnosis.case import Case
from trl_ext.runs.folder import NOT_FINITE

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
