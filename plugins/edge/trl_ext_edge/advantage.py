"""EDGE-GRPO's entropy-driven advantage."""

import torch
from pydantic import Field
from torch import Tensor

from trl_ext import Group, Plugin, Run
from trl_ext.kernels import masked_row_mean, pad_rows


def confidence_scales(entropy: Tensor, mask: Tensor, floor: float = 1e-8) -> Tensor:
    """P̄ / P_i for one group: P_i is row i's mean entropy, and P̄ their mean. A row without tokens keeps a scale of 1."""
    has_tokens = mask.any(dim=1)
    per_row = masked_row_mean(entropy.detach(), mask).clamp(min=floor)
    group_mean = masked_row_mean(per_row[None], has_tokens[None])
    return torch.where(has_tokens, group_mean / per_row, 1.0)


class EdgeAdvantage(Plugin):
    """Scales each advantage by how confident the response was, relative to its group."""

    paper = "EDGE-GRPO, arXiv 2507.21848"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "The entropy is detached. The authors' divisor is not, which adds a gradient that their paper does not show.",
        "Padding is left out of a row's mean entropy, and the mean of those is always taken over the group.",
    )

    floor: float = Field(1e-8, gt=0)
    """The least that a row's mean entropy counts as. It only guards against division by zero."""

    def setup(self, run: Run) -> None:
        run.explain_idle("every group was flat, so there was no advantage to scale")

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        live = [i for i, group in enumerate(groups) if any(rollout.has_advantage for rollout in group.rollouts)]
        results = iter(run.logprobs([rollout for i in live for rollout in groups[i].rollouts]))
        for i in live:
            rollouts = groups[i].rollouts
            entropy = pad_rows([next(results).entropy for _ in rollouts])
            mask = pad_rows([rollout.mask for rollout in rollouts], dtype=torch.bool)
            scales = confidence_scales(entropy, mask, self.floor).tolist()
            groups[i] = groups[i].with_rollouts([r.scaled(scale) for r, scale in zip(rollouts, scales, strict=True)])
            run.log("smallest_scale", min(scales))
            run.log("largest_scale", max(scales))
        run.count("rows_rescaled", sum(rollout.has_advantage for i in live for rollout in groups[i].rollouts))
        return groups
