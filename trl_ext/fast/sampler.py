"""Linear layers for a few rows on a CPU, where they take most of a sampler's time.

For a few rows, one product with the whole weight is bound by memory. A batch of products with blocks of it that fit the
cache is up to twice as fast. The weights are neither copied nor changed.

The group sampler: reads each prompt once, retires finished rows, and records log-probs and entropy on the way.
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

_BLOCK = 32
_MOST_ROWS = 32
_LEAST_WEIGHTS = 2**16


@contextmanager
def use_blocked_linear(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and "forward" not in vars(layer) and _gains(layer.weight):
                stack.enter_context(patch_attributes(layer, forward=partial(_linear, layer.weight, layer.bias)))
        yield


def _gains(weight: Tensor) -> bool:
    plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return plain and weight.is_contiguous() and len(weight) % _BLOCK == 0 and weight.numel() >= _LEAST_WEIGHTS


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > _MOST_ROWS or torch.is_autocast_enabled("cpu"):
        return torch.nn.functional.linear(x, weight, bias)
    blocks = weight.view(-1, _BLOCK, weight.shape[1]).transpose(1, 2)
    product = torch.bmm(rows.expand(len(blocks), -1, -1), blocks).transpose(0, 1).reshape(*x.shape[:-1], -1)
    return product if bias is None else product + bias


# Not cuDNN, which builds and keeps a graph for each shape. Here every step has a new one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HANDLED = {"do_sample", "eos_token_id", "max_new_tokens", "min_p", "temperature", "top_k", "top_p"}
_IRRELEVANT = {
    *("_from_model_config", "bos_token_id", "disable_compile", "max_length", "output_attentions"),
    *("output_hidden_states", "pad_token_id", "transformers_version", "use_cache"),
}
_NEUTRAL = {"repetition_penalty": 1.0, "num_beams": 1, "typical_p": 1.0, "min_length": 0, "min_new_tokens": 0}


@dataclass(frozen=True)
class SamplingSettings:
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    greedy: bool = False
    filters: tuple[Any, ...] = ()
    """transformers' own top-k, top-p and min-p, in its order."""
    row_temperatures: tuple[float, ...] = ()
    """To sample each row at, with 0 for greedy. Log-probs and entropy are recorded at `temperature` even so."""

    @classmethod
    def from_generation_config(cls, model: Any, config: Any) -> "SamplingSettings":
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
def sample_completions(
    model: Any,
    prompts: Sequence[Ids],
    settings: SamplingSettings,
    key: int,
    first_row: int = 0,
    budgets: Sequence[int] | None = None,
    cache: KVCache | None = None,
) -> list[tuple[Ids, LogProbs]]:
    """A completion of each prompt, with its log-probs and entropy at the temperature, before any filter.

    A draw depends on `key`, the row's number counted from `first_row`, and the position, and on nothing else.

    Args:
        budgets: For each row, a limit on its new tokens besides that of the settings. Each is at least 1.
        cache: One that lasts from call to call, for prompts that continue the previous call's rows.
    """
    limits = [min(budget, settings.max_new_tokens) for budget in budgets or [settings.max_new_tokens] * len(prompts)]
    cache = cache or KVCache()
    with route_attention(model), use_blocked_linear(model), sdpa_kernel(_BACKENDS):
        tokens, records = _decode(model, prompts, settings, key, first_row, limits, cache)
    samples = []
    for row, limit in enumerate(limits):
        ids = _until_stop(tokens[row, :limit].tolist(), settings.stop_ids)
        logps, entropy = records[:, row, : len(ids)].tolist()
        if not math.isfinite(sum(logps) + sum(entropy)):  # `generate` fails too; an inverse CDF would draw anything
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
    """On the CPU: `(B, T)` tokens, and `(2, B, T)` log-probs and entropy. A row may go on past its end."""
    device, count, most = model.device, len(prompts), max(limits)
    interval = _tokens_between_waits(device)
    noise = keyed_uniform(key, torch.arange(count, device=device) + first_row, 2 * most).view(count, most, 2)
    tokens = torch.zeros(count, most, dtype=torch.int64, device=device)
    records = torch.zeros(2, count, most, device=device)
    stop_ids, row_limits = to_device([list(settings.stop_ids), limits], device)

    def logits_of(ids: Tensor, positions: Tensor, keep: Tensor | int) -> Tensor:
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
    prefill = cache.start(prompts, most, device)
    logits = logits_of(prefill.ids, prefill.positions, prefill.ends)
    for step in range(most):
        rows, drawn = cache.rows, step + 1
        own = None if temperatures is None else temperatures[rows]
        tokens[rows, step], records[:, rows, step] = _choose(logits, noise[rows, step], settings, own)
        if drawn % interval == 0 and drawn < most:
            has_stopped = (tokens[rows, drawn - interval : drawn, None] == stop_ids).flatten(1).any(dim=1)
            cache.retire(has_stopped | (row_limits[rows] <= drawn))
        if all(limits[row] <= drawn for row in cache.live):
            break
        cache.advance()
        logits = logits_of(tokens[cache.rows, step], cache.positions, 0)
    return tokens[:, :drawn].cpu(), records[:, :, :drawn].cpu()


def _tokens_between_waits(device: torch.device) -> int:
    """To learn which rows have finished is to wait for the device. Until then they run on, which costs a CPU more."""
    return 1 if device.type == "cpu" else 16


def _until_stop(ids: list[int], stop_ids: frozenset[int]) -> Ids:
    end = next((i + 1 for i, token in enumerate(ids) if token in stop_ids), len(ids))
    return tuple(ids[:end])


def apply_temperatures(logits: Tensor, temperatures: Tensor) -> Tensor:
    """`(B, V)` logits, each row over its temperature. At 0, only the likeliest token is left."""
    is_greedy = (temperatures == 0)[:, None]
    is_likeliest = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(dim=1, keepdim=True)
    return (logits / temperatures[:, None].masked_fill(is_greedy, 1)).masked_fill(is_greedy & ~is_likeliest, -math.inf)


def _choose(
    logits: Tensor, noise: Tensor, settings: SamplingSettings, temperatures: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The next tokens, and `(2, B)`: their log-probs, and the entropy."""
    scores = logits.float() if settings.temperature == 1 else logits.float() / settings.temperature
    logps, weights = scores.log_softmax(dim=1), scores.softmax(dim=1)  # on a CPU, faster than `exp`
    if settings.greedy:
        tokens = logits.argmax(dim=1)
    else:
        if temperatures is not None:
            scores = apply_temperatures(logits.float(), temperatures)
        for narrow in settings.filters:
            scores = narrow(None, scores)
        tokens = sample_categorical(
            scores.softmax(dim=1) if settings.filters or temperatures is not None else weights, noise
        )
    chosen = logps.gather(1, tokens[:, None])[:, 0]
    entropy = -logps.mul_(weights).nansum(dim=1)  # a logit of −inf adds nothing
    return tokens, torch.stack([chosen, entropy])
