"""Calls the token hooks. Their values are checked on the device, and a fault is raised before the optimiser steps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.api.tensors import LogProbsFunction, compute_tokens
from trl_ext.api.types import Group, Surrogate, Tokens, flatten_groups
from trl_ext.kernels import clipped_surrogate, masked_row_mean, weighted_sum
from trl_ext.pipeline.batch import PerToken
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.utils.packed import PackedValues, pack_floats

ComparisonFields = Mapping[str, Any]
"""Those of `Tokens` that a comparison with another model fills."""


class LossNormalization(NamedTuple):
    """What turns a sum of losses into the batch's loss."""

    token: Tensor
    """`(B, 1)`: the factor on each of a row's token losses."""
    sequence: float
    """The factor on a loss that is one number for a whole row."""


def add_token_values(pipeline: Pipeline, groups: Sequence[Group]) -> list[Group]:
    """The groups, with the results of every plugin's `token_values` in their rows' `values`."""
    for name in pipeline.plugins_with("token_values") if groups else ():
        with pipeline.metrics.timed(name):
            tokens = pipeline.registry.runs[name].tokens(groups)
        tables = pipeline.registry.call(name, "token_values", partial(_tables, shape=tokens.mask.shape), tokens=tokens)
        rows = iter(
            row.replace(values={**row.values, **{key: table[i, : len(row.completion_ids)] for key, table in tables}})
            for i, row in enumerate(tokens.rollouts)
        )
        groups = [group.with_rollouts([next(rows) for _ in group.rollouts]) for group in groups]
    return list(groups)


def _tables(result: object, shape: torch.Size) -> list[tuple[str, NDArray[np.float32]]]:
    if not isinstance(result, Mapping):
        raise TypeError(f"it must return a dict of tensors, not {type(result).__name__}")
    return [(key, _shaped(values, [shape]).detach().float().cpu().numpy()) for key, values in result.items()]


def compute_batch_weights(pipeline: Pipeline, groups: Sequence[Group], logps_alone: LogProbsFunction) -> list[PerToken]:
    """Each row's token weights from the plugins in batch scope, or None where they are all 1.

    `logps_alone` gives the rows' log-probs if none of those plugins reads the entropy.
    """
    owners = [
        name for name in pipeline.plugins_with("token_weights") if pipeline.registry.needs[name].token_scope == "batch"
    ]
    rollouts, _ = flatten_groups(groups)
    if not owners or not rollouts:
        return [None] * len(rollouts)
    with pipeline.metrics.timed(owners[0]):
        reads_entropy = any(pipeline.registry.needs[name].entropy for name in owners)
        read = pipeline.registry.runs[owners[0]].logprobs if reads_entropy else logps_alone
        tokens = compute_tokens(groups, read, pipeline.services.device)
        weights = torch.where(tokens.mask, _product(pipeline, owners, tokens), 1.0).cpu().numpy()
        return [_kept(row[: len(rollout.completion_ids)]) for row, rollout in zip(weights, rollouts, strict=True)]


def _kept(weights: NDArray[np.float32]) -> PackedValues | None:
    """One row's weights. Those that only keep or drop tokens take a byte each."""
    is_one = weights == 1
    if is_one.all():
        return None
    return PackedValues(is_one.astype(np.uint8)) if (is_one | (weights == 0)).all() else pack_floats(weights)


def compute_micro_batch_weights(pipeline: Pipeline, tokens: Tokens) -> Tensor:
    """The product of the token weights from the plugins that are not in batch scope, as `(B, T)` or `(B, 1)`."""
    owners = [
        name for name in pipeline.plugins_with("token_weights") if pipeline.registry.needs[name].token_scope != "batch"
    ]
    with _on_micro_batch(pipeline):
        return _product(pipeline, owners, replace(tokens, logps=tokens.logps.detach()))


def compute_objectives(
    pipeline: Pipeline, tokens: Tokens, compared: ComparisonFields, weights: Tensor, scales: LossNormalization
) -> list[Tensor]:
    """The loss under each objective that a row names, as its share of the batch's."""
    with _on_micro_batch(pipeline):
        named = {rollout.objective for rollout in tokens.rollouts}
        owners = [name for name in pipeline.plugins_with("objective") if name in named]
        return [
            _objective(pipeline, name, _shown(pipeline, name, tokens, compared), weights, scales) for name in owners
        ]


def compute_extra_losses(
    pipeline: Pipeline, tokens: Tokens, compared: ComparisonFields, scales: LossNormalization
) -> list[Tensor]:
    """Each plugin's `extra_loss`, as its share of the batch's loss."""

    def reduce(name: str, result: object) -> Tensor:
        loss = weighted_sum(_shaped(result, [tokens.mask.shape]), scales.token, tokens.mask)
        return _checked(pipeline, name, "extra_loss", loss)

    losses = []
    with _on_micro_batch(pipeline):
        for name in pipeline.plugins_with("extra_loss"):
            shown = _narrowed(_shown(pipeline, name, tokens, compared), tokens.mask)
            losses.append(pipeline.registry.call(name, "extra_loss", partial(reduce, name), tokens=shown))
    return losses


def _shown(pipeline: Pipeline, name: str, tokens: Tokens, compared: ComparisonFields) -> Tokens:
    """Only the plugin that asked for the comparison gets its fields."""
    return replace(tokens, **compared) if pipeline.registry.needs[name].comparison else tokens


def _narrowed(tokens: Tokens, mask: Tensor) -> Tokens:
    """With this mask, and no gradient outside it. A NaN in another row's term would survive a mask on the result."""
    changes: dict[str, Any] = {"mask": mask}
    for name, values in _with_gradient(tokens).items():
        changes[name] = torch.where(_aligned(mask, values), values, values.detach())
    return replace(tokens, **changes)


def _with_gradient(tokens: Tokens) -> dict[str, Tensor]:
    fields = {"logps": tokens.logps, "top_logps": tokens.top_logps, "divergence": tokens.divergence}
    return {name: values for name, values in fields.items() if values is not None}


def _aligned(per_token: Tensor, values: Tensor) -> Tensor:
    """So that it broadcasts over `(B, T, k)` too."""
    return per_token[:, :, None] if values.dim() == 3 else per_token


def _checked(pipeline: Pipeline, name: str, hook: str, loss: Tensor) -> Tensor:
    if not loss.requires_grad:
        raise ValueError("its loss has no gradient; compute it from tokens.logps")
    pipeline.metrics.record(name, f"{hook}: its loss is not finite", "fault", ~loss.isfinite())
    return loss


def _objective(pipeline: Pipeline, name: str, tokens: Tokens, weights: Tensor, scales: LossNormalization) -> Tensor:
    """One plugin's loss on the rows that name it, with the token weights and `scales` applied."""
    owned = torch.tensor([rollout.objective == name for rollout in tokens.rollouts], device=tokens.mask.device)
    mask = tokens.mask & owned[:, None]
    tokens = _narrowed(tokens, mask)

    def reduce(result: object) -> Tensor:
        if isinstance(result, Surrogate):
            log_ratio = _shaped(result.log_ratio, [mask.shape])
            advantages = _shaped(result.advantages, [mask.shape, owned[:, None].shape])
            factors = weights * scales.token
            loss = clipped_surrogate(log_ratio, advantages, factors, mask, result.lower, result.upper)
        else:
            losses = _shaped(result, [mask.shape, owned.shape])
            if losses.dim() == 2:
                loss = weighted_sum(losses, weights * scales.token, mask)
            else:
                loss = _sum_of_sequences(losses, tokens, weights) * scales.sequence
        return _checked(pipeline, name, "objective", loss)

    return pipeline.registry.call(name, "objective", reduce, tokens=tokens)


def _sum_of_sequences(losses: Tensor, tokens: Tokens, weights: Tensor) -> Tensor:
    """The sum of `(B,)` losses. They have no term for each token, so the weights go on the gradient of their inputs."""
    mask = tokens.mask
    for values in _with_gradient(tokens).values():
        values.register_hook(_aligned(weights, values).mul)  # type: ignore[no-untyped-call]
    # For the log, scale each loss's value by its row's mean weight. That leaves its gradient as it is.
    mean_weights = masked_row_mean(weights.expand_as(mask), mask)
    losses = losses + losses.detach() * (mean_weights - 1)
    return torch.where(mask.any(dim=1), losses, 0.0).sum()


def _product(pipeline: Pipeline, owners: Sequence[str], tokens: Tokens) -> Tensor:
    """The product of these plugins' token weights. An invalid weight counts as 0, and is recorded as a fault."""
    product = torch.ones(len(tokens.rollouts), 1, device=tokens.mask.device)
    check = partial(_shaped, shapes=[tokens.mask.shape, product.shape])
    for name in owners:
        weights = pipeline.registry.call(name, "token_weights", check, tokens=tokens).detach().float()
        valid = weights.isfinite() & (weights >= 0)
        fault = (tokens.mask & ~valid).any()
        pipeline.metrics.record(name, "token_weights: a weight is negative or not finite", "fault", fault)
        product = product * torch.where(valid, weights, 0.0)
    return product


def _shaped(result: object, shapes: Sequence[torch.Size]) -> Tensor:
    if not isinstance(result, Tensor) or result.shape not in shapes:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"it must return a tensor of shape {' or '.join(str(tuple(s)) for s in shapes)}, not {got}")
    return result


@contextmanager
def _on_micro_batch(pipeline: Pipeline) -> Iterator[None]:
    pipeline.metrics.on_micro_batch = True
    try:
        yield
    finally:
        pipeline.metrics.on_micro_batch = False
