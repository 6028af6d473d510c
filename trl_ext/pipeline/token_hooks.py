"""Calls the token hooks, and reduces their results to token weights and losses.

Checking a tensor's values here would mean waiting for the device. So an invalid value is recorded as an error flag in
the `MetricsTracker`, and the step runner raises the error just before the optimiser steps.
"""

import math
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
from trl_ext.utils.devices import upload_arrays
from trl_ext.utils.packed import PackedValues, pack_floats

ComparisonFields = Mapping[str, Any]
"""The fields of `Tokens` that come from a plugin's `Needs.comparison`, by name."""


class LossNormalization(NamedTuple):
    """The factors that turn a sum of losses into a contribution to the batch's loss."""

    token: Tensor
    """`(B, 1)`: the factor on each of a rollout's per-token losses."""
    sequence: float
    """The factor on a per-sequence loss."""


def add_token_values(pipeline: Pipeline, groups: Sequence[Group]) -> list[Group]:
    """Call every plugin's `token_values`, and store the results in `Rollout.values`. Every rank must call this."""
    for name in pipeline.plugins_with("token_values") if groups else ():
        with pipeline.metrics.timed(name):
            tokens = pipeline.registry.runs[name].tokens(groups)
        check = partial(_check_token_values, shape=tokens.mask.shape)
        arrays = pipeline.registry.call(name, "token_values", check, tokens=tokens)
        rollouts = []
        for i, rollout in enumerate(tokens.rollouts):
            new_values = {key: array[i, : len(rollout.completion_ids)] for key, array in arrays}
            rollouts.append(rollout.replace(values={**rollout.values, **new_values}))
        updated = iter(rollouts)
        groups = [group.with_rollouts([next(updated) for _ in group.rollouts]) for group in groups]
    return list(groups)


def _check_token_values(result: object, shape: torch.Size) -> list[tuple[str, NDArray[np.float32]]]:
    """Check the result of `token_values`, and return its (name, array) pairs on the CPU."""
    if not isinstance(result, Mapping):
        raise TypeError(f"it must return a dict of tensors, not {type(result).__name__}")
    return [(key, _check_shape(values, [shape]).detach().float().cpu().numpy()) for key, values in result.items()]


def compute_batch_weights(
    pipeline: Pipeline, groups: Sequence[Group], logprobs_without_entropy: LogProbsFunction
) -> list[PerToken]:
    """Return each rollout's token weights from the plugins whose scope is "batch". Every rank must call this.

    A rollout whose weights are all 1 gets None. `logprobs_without_entropy` is a cheaper way to get log-probs, which is
    used if none of those plugins reads the entropy.
    """
    plugins = [
        name for name in pipeline.plugins_with("token_weights") if pipeline.registry.needs[name].token_scope == "batch"
    ]
    rollouts, _ = flatten_groups(groups)
    if not plugins or not rollouts:
        return [None] * len(rollouts)
    with pipeline.metrics.timed(plugins[0]):
        reads_entropy = any(pipeline.registry.needs[name].entropy for name in plugins)
        compute_logprobs = pipeline.registry.runs[plugins[0]].logprobs if reads_entropy else logprobs_without_entropy
        tokens = compute_tokens(groups, compute_logprobs, pipeline.services.device)
        weights = torch.where(tokens.mask, _multiply_token_weights(pipeline, plugins, tokens), 1.0).cpu().numpy()
        return [
            _pack_weights(padded[: len(rollout.completion_ids)])
            for padded, rollout in zip(weights, rollouts, strict=True)
        ]


def _pack_weights(weights: NDArray[np.float32]) -> PackedValues | None:
    """Store one rollout's weights compactly: None if all are 1, and one byte each if all are 0 or 1."""
    is_one = weights == 1
    if is_one.all():
        return None
    return PackedValues(is_one.astype(np.uint8)) if (is_one | (weights == 0)).all() else pack_floats(weights)


def compute_micro_batch_weights(pipeline: Pipeline, tokens: Tokens) -> Tensor | None:
    """Multiply the `(B, T)` or `(B, 1)` weights of the plugins whose scope is not "batch". None if there are none."""
    plugins = [
        name for name in pipeline.plugins_with("token_weights") if pipeline.registry.needs[name].token_scope != "batch"
    ]
    if not plugins:
        return None
    with _on_micro_batch(pipeline):
        return _multiply_token_weights(pipeline, plugins, replace(tokens, logps=tokens.logps.detach()))


def compute_objectives(
    pipeline: Pipeline,
    tokens: Tokens,
    comparison_fields: ComparisonFields,
    weights: Tensor,
    normalization: LossNormalization,
) -> list[Tensor]:
    """Return the normalised loss of each plugin objective that a rollout in this micro-batch names.

    Args:
        pipeline: The run's pipeline.
        tokens: The micro-batch.
        comparison_fields: The extra fields of `tokens` for the plugin that set `Needs.comparison`.
        weights: The token weights, as `(B, T)` or `(B, 1)`.
        normalization: The factors that turn summed losses into a contribution to the batch's loss.
    """
    with _on_micro_batch(pipeline):
        named = {rollout.objective for rollout in tokens.rollouts}
        plugins = [name for name in pipeline.plugins_with("objective") if name in named]
        losses = []
        for name in plugins:
            plugin_tokens = _tokens_for_plugin(pipeline, name, tokens, comparison_fields)
            losses.append(_compute_objective(pipeline, name, plugin_tokens, weights, normalization))
        return losses


def compute_extra_losses(
    pipeline: Pipeline, tokens: Tokens, comparison_fields: ComparisonFields, normalization: LossNormalization
) -> list[Tensor]:
    """Return each plugin's normalised `extra_loss`. The arguments are as for `compute_objectives`."""

    def reduce(name: str, result: object) -> Tensor:
        loss = weighted_sum(_check_shape(result, [tokens.mask.shape]), normalization.token, tokens.mask)
        return _check_loss(pipeline, name, "extra_loss", loss)

    losses = []
    with _on_micro_batch(pipeline):
        for name in pipeline.plugins_with("extra_loss"):
            plugin_tokens = _tokens_for_plugin(pipeline, name, tokens, comparison_fields)
            plugin_tokens = _restrict_to_mask(plugin_tokens, tokens.mask)
            losses.append(pipeline.registry.call(name, "extra_loss", partial(reduce, name), tokens=plugin_tokens))
    return losses


def _tokens_for_plugin(pipeline: Pipeline, name: str, tokens: Tokens, comparison_fields: ComparisonFields) -> Tokens:
    """Return the `Tokens` for one plugin. Only the plugin that requested the comparison receives its fields."""
    return replace(tokens, **comparison_fields) if pipeline.registry.needs[name].comparison else tokens


def _restrict_to_mask(tokens: Tokens, mask: Tensor) -> Tokens:
    """Return `tokens` with this mask, and with no gradient outside it.

    Masking the plugin's result is not enough: a NaN at a masked position would still reach the gradient.
    """
    changes: dict[str, Any] = {"mask": mask}
    for name, values in _differentiable_fields(tokens).items():
        changes[name] = torch.where(_unsqueeze_like(mask, values), values, values.detach())
    return replace(tokens, **changes)


def _differentiable_fields(tokens: Tokens) -> dict[str, Tensor]:
    """Return the fields of `tokens` that have a gradient, by name."""
    fields = {"logps": tokens.logps, "top_logps": tokens.top_logps, "divergence": tokens.divergence}
    return {name: values for name, values in fields.items() if values is not None}


def _unsqueeze_like(per_token: Tensor, values: Tensor) -> Tensor:
    """Add a last dimension to `per_token` if `values` has the shape `(B, T, k)`, so that the two broadcast."""
    return per_token[:, :, None] if values.dim() == 3 else per_token


def _check_loss(pipeline: Pipeline, name: str, hook: str, loss: Tensor) -> Tensor:
    """Return the loss, after checking that it has a gradient and recording an error flag if it is not finite."""
    if not loss.requires_grad:
        raise ValueError("its loss has no gradient; compute it from tokens.logps")
    pipeline.metrics.record(name, f"{hook}: its loss is not finite", "error", ~loss.isfinite())
    return loss


def _compute_objective(
    pipeline: Pipeline, name: str, tokens: Tokens, weights: Tensor, normalization: LossNormalization
) -> Tensor:
    """Return one plugin's loss on the rollouts that name it, with token weights and normalisation applied."""
    (is_assigned,) = upload_arrays(
        [[rollout.objective == name for rollout in tokens.rollouts]], tokens.mask.device, bool
    )
    mask = tokens.mask & is_assigned[:, None]
    tokens = _restrict_to_mask(tokens, mask)

    def reduce(result: object) -> Tensor:
        if isinstance(result, Surrogate):
            log_ratio = _check_shape(result.log_ratio, [mask.shape])
            advantages = _check_shape(result.advantages, [mask.shape, is_assigned[:, None].shape])
            factors = weights * normalization.token
            loss = clipped_surrogate(log_ratio, advantages, factors, mask, result.lower, result.upper)
        else:
            losses = _check_shape(result, [mask.shape, is_assigned.shape])
            if losses.dim() == 2:
                loss = weighted_sum(losses, weights * normalization.token, mask)
            else:
                loss = _sum_sequence_losses(losses, tokens, weights) * normalization.sequence
        return _check_loss(pipeline, name, "objective", loss)

    return pipeline.registry.call(name, "objective", reduce, tokens=tokens)


def _sum_sequence_losses(losses: Tensor, tokens: Tokens, weights: Tensor) -> Tensor:
    """Sum `(B,)` per-sequence losses.

    They have no per-token terms to multiply, so the token weights are applied to the gradients of their inputs.
    """
    mask = tokens.mask
    for values in _differentiable_fields(tokens).values():
        values.register_hook(_unsqueeze_like(weights, values).mul)  # type: ignore[no-untyped-call]
    # Scale each loss's logged value by its rollout's mean weight, without changing its gradient.
    mean_weights = masked_row_mean(weights.expand_as(mask), mask)
    losses = losses + losses.detach() * (mean_weights - 1)
    return torch.where(mask.any(dim=1), losses, 0.0).sum()


def _multiply_token_weights(pipeline: Pipeline, plugins: Sequence[str], tokens: Tokens) -> Tensor:
    """Multiply these plugins' token weights. An invalid weight counts as 0, and records an error flag."""
    factors = []
    check = partial(_check_shape, shapes=[tokens.mask.shape, tokens.mask[:, :1].shape])
    for name in plugins:
        weights = pipeline.registry.call(name, "token_weights", check, tokens=tokens).detach().float()
        valid = (weights >= 0) & (weights < torch.inf)
        any_invalid = (tokens.mask & ~valid).any()
        pipeline.metrics.record(name, "token_weights: a weight is negative or not finite", "error", any_invalid)
        factors.append(torch.where(valid, weights, 0.0))
    return math.prod(factors[1:], start=factors[0])


def _check_shape(result: object, shapes: Sequence[torch.Size]) -> Tensor:
    """Return `result`, after checking that it is a tensor with one of these shapes."""
    if not isinstance(result, Tensor) or result.shape not in shapes:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"it must return a tensor of shape {' or '.join(str(tuple(s)) for s in shapes)}, not {got}")
    return result


@contextmanager
def _on_micro_batch(pipeline: Pipeline) -> Iterator[None]:
    """Mark the hook calls in this block as running on this rank's own micro-batch."""
    pipeline.metrics.on_micro_batch = True
    try:
        yield
    finally:
        pipeline.metrics.on_micro_batch = False
