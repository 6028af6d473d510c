"""The parts of TRL's world that the plugin pipeline does not handle. Without plugins, TRL's own loop takes them."""

from collections.abc import Collection
from typing import Any

from trl_ext.backend import trl_api as seams
from trl_ext.errors import UsageError


def find_unsupported_setting(args: Any) -> str | None:
    """What stands in the way, as far as can be told without the model."""
    if args.use_vllm and args.vllm_importance_sampling_correction:
        cure = "(set vllm_importance_sampling_correction to false)"
        if not seams.CORRECTS_VLLM_IN_LOSS:
            return f"the vLLM correction of this older TRL {cure}"
        if args.top_p < 1 or (args.top_k or 0) > 0 or args.min_p or _is_structured(args):
            return f"the vLLM correction under top_p, top_k, min_p or structured outputs {cure}"
    return None


def check_sampling_settings(args: Any) -> None:
    """Refuse settings under which the first request would fail."""
    if args.use_vllm:
        check_vllm_temperature((args.generation_kwargs or {}).get("temperature", args.temperature), "The run")


def check_vllm_temperature(temperature: float | None, asker: str) -> None:
    if temperature is not None and temperature > 2:
        raise UsageError(
            f"{asker} has a temperature of {temperature:g}, and vLLM takes at most 2. Lower it, or unset use_vllm."
        )


def check_plugins_supported(plugins: Collection[str], obstacle: str | None) -> None:
    if plugins and obstacle:
        raise UsageError(f"Plugins ({', '.join(plugins)}) do not work with {obstacle}. Remove one or the other.")


def _is_structured(args: Any) -> bool:
    return args.vllm_structured_outputs_regex is not None or "structured_outputs" in (args.generation_kwargs or {})
