"""EDGE-GRPO's entropy-driven advantage."""

import torch
from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Run
from trl_ext.kernels import masked_row_mean, pad_rows

_LARGEST_SCALE = 50


def confidence_scales(entropy: Tensor, mask: Tensor, floor: float = 1e-8) -> Tensor:
    """Return the scale P̄ / P_i for each rollout of one group.

    P_i is rollout i's mean entropy, and P̄ is the mean of the P_i. A rollout without tokens gets a scale of 1.
    """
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
        "Padding is left out of a rollout's mean entropy, and those means are always averaged over the group.",
    )

    floor: float = Field(1e-8, gt=0)
    """A lower bound on a rollout's mean entropy. The default only guards against division by zero."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("every group had zero variance, so there was no advantage to scale")
        return Needs(traits=("compares rows", "reweights advantages"))

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        to_scale = [i for i, group in enumerate(groups) if any(row.has_advantage for row in group.rollouts)]
        logprobs = iter(run.logprobs([row for i in to_scale for row in groups[i].rollouts if any(row.mask)]))
        for i in to_scale:
            rows = groups[i].rollouts
            mask = pad_rows([row.mask for row in rows], dtype=torch.bool)
            entropy = pad_rows([next(logprobs).entropy if any(row.mask) else () for row in rows], width=mask.shape[1])
            scales = confidence_scales(entropy, mask, self.floor).tolist()
            groups[i] = groups[i].with_rollouts([row.scaled(scale) for row, scale in zip(rows, scales, strict=True)])
            run.log("smallest_scale", min(scales))
            run.log("largest_scale", max(scales))
            if max(scales) > _LARGEST_SCALE:
                run.warn(
                    f"a rollout with almost no entropy had its advantage scaled up over {_LARGEST_SCALE} times, so it "
                    "dominates the update. Raise `floor`, for instance to 0.01."
                )
        run.count("rows_rescaled", sum(row.has_advantage for i in to_scale for row in groups[i].rollouts))
        return groups
