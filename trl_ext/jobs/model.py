"""A model's parameters and widths, from its configuration alone."""

import copy
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    """Without any adapter."""
    adapter: int
    quantisable: int
    """The parameters of the linear layers, but for the head."""
    embeddings: int
    """The parameters of the embeddings and the head."""
    stored_bytes: int
    """Of one parameter, in the checkpoint."""
    layers: int
    hidden: int
    queries: int
    """The width of all query heads together. `keys` is that of the key heads."""
    keys: int
    has_qk_norm: bool
    """Whether queries and keys have norms of their own."""
    experts: int
    """Those that a token passes, or 0 in a dense model."""
    inner: int
    """The width within the MLP, or within all of a token's experts."""
    context: int

    @classmethod
    def from_config(cls, config: Any, adapter: Any = None) -> "ModelSize | None":
        """None if transformers does not ship the architecture. `adapter` is a PEFT configuration."""
        architecture = getattr(transformers, (getattr(config, "architectures", None) or [""])[0], None)
        if architecture is None:
            return None
        with torch.device("meta"):
            model = architecture(copy.deepcopy(config))
            parameters, head = model.num_parameters(), model.get_output_embeddings()
            linear = (part for part in model.modules() if isinstance(part, torch.nn.Linear) and part is not head)
            quantisable = sum(part.weight.numel() for part in linear)
            ends = {part.weight for part in (model.get_input_embeddings(), head) if part is not None}
            norms_heads = any(name.endswith("q_norm") for name, _ in model.named_modules())
            added = peft.get_peft_model(model, adapter).get_nb_trainable_parameters()[0] if adapter else 0
        text = config.get_text_config()
        heads = getattr(text, "num_attention_heads", None) or 1
        head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
        experts = getattr(text, "num_experts_per_tok", None) or 0
        inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
        return cls(
            parameters=parameters,
            adapter=added,
            quantisable=quantisable,
            embeddings=sum(weight.numel() for weight in ends),
            stored_bytes=(config.dtype or torch.float32).itemsize,
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            queries=heads * head_width,
            keys=(getattr(text, "num_key_value_heads", None) or heads) * head_width,
            has_qk_norm=norms_heads,
            experts=experts,
            inner=(inner if isinstance(inner, int) else 4 * text.hidden_size) * max(experts, 1),
            context=getattr(text, "max_position_embeddings", None) or 0,
        )

    @property
    def gathered_parameters(self) -> float:
        """The parameters that are whole at once in a sharded model: its ends, a layer, and the next."""
        return self.embeddings + 2 * (self.parameters - self.embeddings) / self.layers

    def layer_bytes(self, width: int) -> int:
        """What one layer of Llama's kind keeps of a token for the backward pass, in numbers of `width` bytes."""
        attention = (2 * width + (4 + width) * self.has_qk_norm) * (self.queries + self.keys)
        mlp = width * (4 * self.inner + 2 * self.experts * self.hidden)
        return 2 * self.norm_bytes(width) + attention + mlp

    def norm_bytes(self, width: int) -> int:
        """What a norm keeps of a token: its input in float32, that normalised, and its output."""
        return (4 + 2 * width) * self.hidden

    def cache_bytes(self, width: int) -> int:
        """A token's keys and values, in all layers."""
        return 2 * self.layers * self.keys * width
