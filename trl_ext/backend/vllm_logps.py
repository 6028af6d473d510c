"""Says whether the log-probs that vLLM reports can be compared with the policy's, under the run's sampling settings."""

from typing import Any

_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
"""Each penalty, with the value that turns it off."""


def get_sampling_setting(args: Any, name: str) -> Any:
    """Return the value that vLLM gets for a sampling setting. `generation_kwargs` overrides the config's own field."""
    return (args.generation_kwargs or {}).get(name, getattr(args, name, None))


def is_truncated(args: Any) -> bool:
    """Return whether vLLM samples each token from a candidate set that may be smaller than the vocabulary."""
    top_p, top_k, min_p = (get_sampling_setting(args, name) for name in ("top_p", "top_k", "min_p"))
    has_grammar = args.vllm_structured_outputs_regex or get_sampling_setting(args, "structured_outputs")
    return bool((top_p or 1) < 1 or (top_k or 0) > 0 or min_p or has_grammar)


def can_return_candidates(args: Any) -> bool:
    """Return whether the settings let vLLM return each token's candidate set, whose size it bounds by `top_k`."""
    return bool((get_sampling_setting(args, "top_k") or 0) > 0)


def why_logps_are_unusable(args: Any, logprobs_mode: str | None, has_candidates: bool) -> str | None:
    """Return why vLLM's log-probs cannot be compared with the policy's, and the fix. None if they can.

    Args:
        logprobs_mode: The server's `--logprobs-mode`. Raw log-probs are the policy's, at a temperature of 1.
        has_candidates: Whether vLLM returns each token's candidate set.
    """
    if logprobs_mode == "raw_logprobs" and args.temperature == get_sampling_setting(args, "temperature") == 1:
        return None
    if logprobs_mode != "processed_logprobs":
        return (
            "The vLLM server does not report the log-probs that it samples from. Start it with `--logprobs-mode "
            "processed_logprobs`."
        )
    for name, neutral in _PENALTIES.items():
        if get_sampling_setting(args, name) not in (None, neutral):
            return f"vLLM's log-probs include {name}, and the policy's do not. Set it to {neutral:g}."
    if not is_truncated(args) or has_candidates:
        return None
    fix = "Set top_k too, such as to 512."
    if can_return_candidates(args):
        fix = "Use vLLM 0.30 or later, and start a server with `--return-sampling-mask --enable-scale-out`."
    return f"vLLM normalises its log-probs over each token's candidate set, and does not return the set. {fix}"
