"""How many tokens a prompt and its completion may take together, and what happens past that."""

from dataclasses import dataclass
from typing import Any

_POSITION_TABLES = {
    *("bart", "bert", "bigbird_pegasus", "biogpt", "blenderbot", "codegen", "ctrl", "gpt2", "gpt_bigcode", "gpt_neo"),
    *("gptj", "marian", "mbart", "mpt", "mvp", "openai-gpt", "opt", "pegasus", "plbart", "roberta"),
}
"""Architectures that look positions up, and fail past the last. A configuration does not say so. Others run on."""


@dataclass(frozen=True)
class ContextLimit:
    tokens: int
    description: str
    """With the key that sets it."""
    is_hard: bool
    """Whether a prompt that fills it ends the run."""
    overflow_effect: str
    """What happens to a completion that reaches it."""
    fix: str = "use a model with a longer context"


def find_context_limit(config: Any, args: Any, vllm_max_length: int | None = None) -> ContextLimit | None:
    """None if the model has no limit, as one with a recurrent state has none. `of_vllm` is known once vLLM runs."""
    if vllm_max_length and args.vllm_mode == "server":
        name = f"the vLLM server's maximum length of {vllm_max_length:,} tokens (--max-model-len)"
        return ContextLimit(vllm_max_length, name, True, "is cut there", "start the server with a longer one")
    config = config.get_text_config()
    key = "max_seq_len" if config.model_type == "mpt" else "max_position_embeddings"
    tokens = _stretched(getattr(config, key, None) or 0, getattr(config, "rope_parameters", None) or {})
    name = f"the model's context of {tokens:,} tokens ({config.attribute_map.get(key, key)})"
    colocated = args.use_vllm and args.vllm_mode == "colocate"
    if colocated and args.vllm_max_model_length:
        name = f"vLLM's maximum length of {args.vllm_max_model_length:,} tokens (vllm_max_model_length)"
        return ContextLimit(args.vllm_max_model_length, name, True, "is cut there", "raise vllm_max_model_length")
    if tokens <= 0:
        return None
    if colocated:
        return ContextLimit(tokens, name, True, "is cut there")
    if config.model_type in _POSITION_TABLES:
        return ContextLimit(tokens, name, True, "is cut there, with the others of its batch")
    if args.use_vllm:  # a server has a maximum of its own, which is the model's unless it was started with another
        return ContextLimit(tokens, name, False, "is cut there, unless the vLLM server allows more")
    return ContextLimit(tokens, name, False, "goes on at positions that the model never learned")


def _stretched(tokens: int, rope: dict[str, Any]) -> int:
    """These kinds of scaling lengthen the context, which max_position_embeddings need not show."""
    if rope.get("rope_type") not in ("dynamic", "linear", "yarn"):
        return tokens
    original = rope.get("original_max_position_embeddings") or tokens
    return max(tokens, int(original * (rope.get("factor") or 1)))
