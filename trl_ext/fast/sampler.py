"""The group sampler: reads each prompt once, retires finished rows, and records log-probs and entropy on the way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trl_ext.fast.attention.routing import own_attention
from trl_ext.fast.cache import Cache
from trl_ext.fast.narrow import narrow_products
from trl_ext.fast.packing import Row, pack
from trl_ext.kernels.selection import draw_from, keyed_uniform
from trl_ext.types import LogProbs

# Not cuDNN, which builds and keeps a graph for each shape. Here every step has a new one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HANDLED = {"do_sample", "eos_token_id", "max_new_tokens", "min_p", "temperature", "top_k", "top_p"}
_IRRELEVANT = {
    *("_from_model_config", "bos_token_id", "disable_compile", "max_length", "output_attentions"),
    *("output_hidden_states", "pad_token_id", "transformers_version", "use_cache"),
}
_NEUTRAL = {"repetition_penalty": 1.0, "num_beams": 1, "typical_p": 1.0, "min_length": 0, "min_new_tokens": 0}


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    greedy: bool = False
    filters: tuple[Any, ...] = ()
    """transformers' own top-k, top-p and min-p, in its order."""

    @classmethod
    def of(cls, model: Any, config: Any) -> "Settings":
        """What `model.generate(generation_config=config)` would do. Raises NotImplementedError if this cannot."""
        values = {
            k: v for source in (model.generation_config, config) for k, v in source.to_dict().items() if v is not None
        }
        for key, value in values.items():
            if key not in _HANDLED | _IRRELEVANT and value != _NEUTRAL.get(key):
                raise NotImplementedError(f"generation uses {key}")
        if "max_new_tokens" not in values:
            raise NotImplementedError("max_completion_length is not set")
        stops, top_k = values.get("eos_token_id", []), values.get("top_k", 50)  # transformers' default
        filters = [
            *([transformers.TopKLogitsWarper(top_k)] if top_k else []),
            *([transformers.TopPLogitsWarper(values["top_p"])] if values.get("top_p", 1) < 1 else []),
            *([transformers.MinPLogitsWarper(values["min_p"])] if values.get("min_p") else []),
        ]
        stop_ids = frozenset([stops] if isinstance(stops, int) else stops)
        return cls(
            values["max_new_tokens"],
            stop_ids,
            values.get("temperature", 1.0),
            not values.get("do_sample"),
            tuple(filters),
        )


@torch.no_grad()
def sample(
    model: Any, prompts: Sequence[tuple[int, ...]], settings: Settings, key: int, first_row: int = 0
) -> list[tuple[tuple[int, ...], LogProbs]]:
    """A completion of each prompt, with its log-probs and entropy at the temperature, before any filter.

    A draw depends on `key`, the row's number counted from `first_row`, and the position, and on nothing else.
    """
    device, distinct = model.device, {prompt: i for i, prompt in enumerate(dict.fromkeys(prompts))}
    packing = pack([Row(prompt, (0,)) for prompt in distinct], device)
    owners = torch.tensor([distinct[prompt] for prompt in prompts], device=device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    cache = Cache(packing, owners, lengths, settings.max_new_tokens)
    rows = torch.arange(len(prompts), device=device)
    noise = keyed_uniform(key, rows + first_row, 2 * settings.max_new_tokens).view(len(prompts), -1, 2)
    records = torch.zeros(2, len(prompts), settings.max_new_tokens, device=device)
    completions: list[list[int]] = [[] for _ in prompts]
    live = list(range(len(prompts)))

    def logits_of(ids: Tensor, positions: Tensor, keep: Tensor | int) -> Tensor:
        output = model(
            input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=keep, trl_ext_layout=cache
        )
        logits: Tensor = output.logits[0]
        return logits

    with own_attention(model), narrow_products(model), sdpa_kernel(_BACKENDS):
        ends = packing.spread[torch.arange(len(distinct)), [len(prompt) - 1 for prompt in distinct]]
        logits = logits_of(packing.ids, packing.positions, ends)[owners]
        for step in range(settings.max_new_tokens):
            tokens, records[:, rows, step] = _choose(logits, noise[rows, step], settings)
            chosen = tokens.tolist()
            for row, token in zip(live, chosen, strict=True):
                completions[row].append(token)
            finished = [place for place, token in enumerate(chosen) if token in settings.stop_ids]
            if len(finished) == len(live) or step + 1 == settings.max_new_tokens:
                break
            if finished:
                order = cache.retire(finished)
                live, rows, tokens = [live[place] for place in order], rows[order], tokens[order]
            cache.advance()
            logits = logits_of(tokens[None], lengths[rows][None] + step, 0)
    if not records.isfinite().all():  # `generate` fails here too; an inverse CDF would go on with arbitrary tokens
        raise RuntimeError("The model's logits are not finite, so training has diverged. Lower the learning rate.")
    logps, entropy = records.cpu()
    return [
        (tuple(ids), LogProbs(tuple(logps[i, : len(ids)].tolist()), tuple(entropy[i, : len(ids)].tolist())))
        for i, ids in enumerate(completions)
    ]


def _choose(logits: Tensor, noise: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The next tokens, and `(2, B)`: their log-probs, and the entropy."""
    scores = logits.float() if settings.temperature == 1 else logits.float() / settings.temperature
    logps = scores.log_softmax(dim=1)
    weights = logps.exp()
    if settings.greedy:
        tokens = logits.argmax(dim=1)
    else:
        for narrow in settings.filters:
            scores = narrow(None, scores)
        tokens = draw_from(scores.softmax(dim=1) if settings.filters else weights, noise)
    chosen = logps.gather(1, tokens[:, None])[:, 0]
    entropy = -logps.mul_(weights).nansum(dim=1)  # a logit of −inf adds nothing
    return tokens, torch.stack([chosen, entropy])
