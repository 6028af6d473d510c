"""The sampler of the `group_sampler` fast path, which replaces `model.generate`.

It prefills each prompt once, stops computing finished sequences, and records log-probs and entropy as it samples. It
samples from the same distribution as `generate`, but a given seed does not produce the same tokens. Its attention uses
a mask, so on a GPU it does not use FlashAttention.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trl_ext.api.episodes import Ids
from trl_ext.api.types import LogProbs
from trl_ext.fast.kv_cache import KVCache, to_device
from trl_ext.fast.routing import route_attention
from trl_ext.kernels.ops import keyed_uniform, sample_categorical
from trl_ext.utils.patching import patch_attributes

# cuDNN is left out. It builds and keeps a graph for each shape, and every decoding step has a new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SUPPORTED_KEYS = {"do_sample", "eos_token_id", "max_new_tokens", "min_p", "temperature", "top_k", "top_p"}
_IGNORED_KEYS = {
    *("_from_model_config", "bos_token_id", "disable_compile", "max_length", "output_attentions"),
    *("output_hidden_states", "pad_token_id", "transformers_version", "use_cache"),
}
_NEUTRAL_VALUES = {"repetition_penalty": 1.0, "num_beams": 1, "typical_p": 1.0, "min_length": 0, "min_new_tokens": 0}
"""Generation settings that the sampler does not implement, with the value at which each has no effect."""
_WEIGHT_BLOCK_ROWS = 32
_MAX_BLOCKED_INPUTS = 32
_LEAST_WEIGHTS = 2**16


@dataclass(frozen=True)
class SamplingSettings:
    """The generation settings that the group sampler supports."""

    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    greedy: bool = False
    filters: tuple[Any, ...] = ()
    """transformers' own top-k, top-p and min-p processors, in the order in which it applies them."""
    row_temperatures: tuple[float, ...] = ()
    """If given, the sampling temperature of each prompt, with 0 for greedy decoding.

    Log-probs and entropy are still recorded at `temperature`.
    """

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
def sample_completions(
    model: Any,
    prompts: Sequence[Ids],
    settings: SamplingSettings,
    key: int,
    first_row: int = 0,
    budgets: Sequence[int] | None = None,
    cache: KVCache | None = None,
) -> list[tuple[Ids, LogProbs]]:
    """Sample one completion for each prompt.

    Args:
        key: The random key. The noise for a token depends only on this key, the prompt's number and the token's index
            in the completion, so it does not depend on how prompts are batched.
        first_row: The number of the first prompt. The other prompts are numbered consecutively.
        budgets: A limit on each prompt's new tokens, in addition to `settings.max_new_tokens`. Each is at least 1.
        cache: A persistent cache, for prompts that continue the sequences of the previous call.

    Returns:
        For each prompt, the completion's ids, and their log-probs and entropy. These are computed at
        `settings.temperature`, before top-k, top-p and min-p.

    Raises:
        RuntimeError: If the model's logits are not finite.
    """
    limits = [min(budget, settings.max_new_tokens) for budget in budgets or [settings.max_new_tokens] * len(prompts)]
    cache = cache or KVCache()
    with route_attention(model), use_blocked_linear(model), sdpa_kernel(_ATTENTION_BACKENDS):
        tokens, records = _decode(model, prompts, settings, key, first_row, limits, cache)
    samples = []
    for row, limit in enumerate(limits):
        ids = _truncate_at_stop(tokens[row, :limit].tolist(), settings.stop_ids)
        logps, entropy = records[:, row, : len(ids)].tolist()
        # `generate` raises here too. Sampling by inverse CDF would silently return arbitrary tokens.
        if not math.isfinite(sum(logps) + sum(entropy)):
            raise RuntimeError("The model's logits are not finite, so training has diverged. Lower the learning rate.")
        samples.append((ids, LogProbs(tuple(logps), tuple(entropy))))
    cache.finish([ids for ids, _ in samples])
    return samples


def _decode(
    model: Any,
    prompts: Sequence[Ids],
    settings: SamplingSettings,
    key: int,
    first_row: int,
    limits: list[int],
    cache: KVCache,
) -> tuple[Tensor, Tensor]:
    """Run the decoding loop. Return `(B, T)` tokens and `(2, B, T)` log-probs and entropy, on the CPU.

    A sequence can run past its stop token or its limit, so the caller must truncate it.
    """
    device, count, max_steps = model.device, len(prompts), max(limits)
    interval = _tokens_between_waits(device)
    noise = keyed_uniform(key, torch.arange(count, device=device) + first_row, 2 * max_steps).view(count, max_steps, 2)
    tokens = torch.zeros(count, max_steps, dtype=torch.int64, device=device)
    records = torch.zeros(2, count, max_steps, device=device)
    stop_ids, row_limits = to_device([list(settings.stop_ids), limits], device)

    def compute_logits(ids: Tensor, positions: Tensor, keep: Tensor | int) -> Tensor:
        output = model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=keep,
            trl_ext_layout=cache,
        )
        logits: Tensor = output.logits[0]
        return logits

    temperatures = torch.tensor(settings.row_temperatures, device=device) if settings.row_temperatures else None
    prefill = cache.start(prompts, max_steps, device)
    logits = compute_logits(prefill.ids, prefill.positions, prefill.ends)
    for step in range(max_steps):
        rows, num_sampled = cache.rows, step + 1
        active_temperatures = None if temperatures is None else temperatures[rows]
        tokens[rows, step], records[:, rows, step] = _sample_next_tokens(
            logits, noise[rows, step], settings, active_temperatures
        )
        if num_sampled % interval == 0 and num_sampled < max_steps:
            has_stopped = (tokens[rows, num_sampled - interval : num_sampled, None] == stop_ids).flatten(1).any(dim=1)
            cache.retire(has_stopped | (row_limits[rows] <= num_sampled))
        if all(limits[row] <= num_sampled for row in cache.active):
            break
        cache.advance()
        logits = compute_logits(tokens[cache.rows, step], cache.positions, 0)
    return tokens[:, :num_sampled].cpu(), records[:, :, :num_sampled].cpu()


def _sample_next_tokens(
    logits: Tensor, noise: Tensor, settings: SamplingSettings, temperatures: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the next token of each sequence, and a `(2, B)` tensor of the tokens' log-probs and the entropy."""
    scores = logits.float() if settings.temperature == 1 else logits.float() / settings.temperature
    logps, probabilities = scores.log_softmax(dim=1), scores.softmax(dim=1)  # on a CPU, faster than `exp`
    if settings.greedy:
        tokens = logits.argmax(dim=1)
    else:
        if temperatures is not None:
            scores = apply_temperatures(logits.float(), temperatures)
        for logits_filter in settings.filters:
            scores = logits_filter(None, scores)
        tokens = sample_categorical(
            scores.softmax(dim=1) if settings.filters or temperatures is not None else probabilities, noise
        )
    chosen = logps.gather(1, tokens[:, None])[:, 0]
    entropy = -logps.mul_(probabilities).nansum(dim=1)  # a logit of −inf adds nothing
    return tokens, torch.stack([chosen, entropy])


def apply_temperatures(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Divide each row of the `(B, V)` logits by its temperature. A temperature of 0 keeps only the likeliest token."""
    is_greedy = (temperatures == 0)[:, None]
    is_likeliest = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(dim=1, keepdim=True)
    return (logits / temperatures[:, None].masked_fill(is_greedy, 1)).masked_fill(is_greedy & ~is_likeliest, -math.inf)


def _tokens_between_waits(device: torch.device) -> int:
    """Return how many tokens to sample between two checks for finished sequences.

    Each check is a host sync, and a call of the sampler has six more. On a GPU it is cheaper to let a sequence run up
    to 15 tokens past its end and discard them. On a CPU the extra tokens cost more than the check.
    """
    return 1 if device.type == "cpu" else 16


def _truncate_at_stop(ids: list[int], stop_ids: frozenset[int]) -> Ids:
    """Return the ids up to and including the first stop token."""
    end = next((i + 1 for i, token in enumerate(ids) if token in stop_ids), len(ids))
    return tuple(ids[:end])


@contextmanager
def use_blocked_linear(model: Any) -> Iterator[None]:
    """Within the block, speed up the model's large fp32 linear layers for small batches on a CPU.

    These layers take most of the sampler's time on a CPU. With few inputs, one product with the whole weight is limited
    by memory bandwidth. A batch of products with blocks of the weight that fit the CPU's cache is up to twice as fast.
    The weights are neither copied nor changed.
    """
    with ExitStack() as stack:
        for layer in model.modules():
            if (
                type(layer) is torch.nn.Linear
                and "forward" not in vars(layer)
                and _benefits_from_blocking(layer.weight)
            ):
                stack.enter_context(patch_attributes(layer, forward=partial(_blocked_linear, layer.weight, layer.bias)))
        yield


def _benefits_from_blocking(weight: Tensor) -> bool:
    """Return whether a weight is a large, plain fp32 parameter on the CPU that divides evenly into blocks."""
    plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return (
        plain and weight.is_contiguous() and len(weight) % _WEIGHT_BLOCK_ROWS == 0 and weight.numel() >= _LEAST_WEIGHTS
    )


def _blocked_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """Apply a linear layer block by block, or in the usual way for a large batch or under autocast."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > _MAX_BLOCKED_INPUTS or torch.is_autocast_enabled("cpu"):
        return torch.nn.functional.linear(x, weight, bias)
    blocks = weight.view(-1, _WEIGHT_BLOCK_ROWS, weight.shape[1]).transpose(1, 2)
    product = torch.bmm(rows.expand(len(blocks), -1, -1), blocks).transpose(0, 1).reshape(*x.shape[:-1], -1)
    return product if bias is None else product + bias
