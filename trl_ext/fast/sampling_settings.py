"""The generation settings that the group sampler supports, read from transformers' `GenerationConfig`."""

from dataclasses import dataclass
from typing import Any

_SUPPORTED_KEYS = {
    *("do_sample", "eos_token_id", "max_new_tokens", "min_p", "suppress_tokens", "temperature", "top_k", "top_p"),
}
_IGNORED_KEYS = {
    *("_from_model_config", "bos_token_id", "disable_compile", "max_length", "output_attentions"),
    *("output_hidden_states", "pad_token_id", "transformers_version", "use_cache"),
}
_NEUTRAL_VALUES = {
    "repetition_penalty": 1.0,
    "num_beams": 1,
    "typical_p": 1.0,
    "min_length": 0,
    "min_new_tokens": 0,
    "cache_implementation": "hybrid",  # in Gemma's checkpoints; transformers ignores it
}
"""Generation settings that the sampler does not implement, with the value at which each has no effect."""


@dataclass(frozen=True)
class SamplingSettings:
    """How to sample, and when to stop. The defaults of the filters switch them off."""

    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    greedy: bool = False
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    suppressed_ids: frozenset[int] = frozenset()

    @classmethod
    def from_generation_config(cls, model: Any, config: Any) -> "SamplingSettings":
        """Return the settings that match `model.generate(generation_config=config)`.

        Raises:
            NotImplementedError: If the config uses a feature that the sampler lacks, or sets no length limit.
        """
        values = {
            k: v for source in (model.generation_config, config) for k, v in source.to_dict().items() if v is not None
        }
        for key, value in values.items():
            if key not in _SUPPORTED_KEYS | _IGNORED_KEYS and value != _NEUTRAL_VALUES.get(key):
                raise NotImplementedError(f"generation uses {key}")
        if "max_new_tokens" not in values:
            raise NotImplementedError("max_completion_length is not set")
        stops = values.get("eos_token_id", [])
        return cls(
            max_new_tokens=values["max_new_tokens"],
            stop_ids=frozenset([stops] if isinstance(stops, int) else stops),
            temperature=values.get("temperature", 1.0),
            greedy=not values.get("do_sample"),
            top_k=values.get("top_k", 50),  # transformers' default
            top_p=values.get("top_p", 1.0),
            min_p=values.get("min_p", 0.0),
            suppressed_ids=frozenset(values.get("suppress_tokens", ())),
        )
