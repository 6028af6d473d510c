"""DPPO: the trust region limits the change in a token's probability, instead of its importance ratio."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from trl_ext import Needs, Plugin, Remedy, Run, Tokens

Measure = Literal["tv", "kl"]
_DEFAULT_DELTAS = {"tv": 0.15, "kl": 0.05}


def binary_divergence(logps: Tensor, sampler_logps: Tensor, measure: Measure) -> Tensor:
    """Return the divergence D between the sampler μ and the policy π, over two outcomes: this token, or any other."""
    pi, mu = logps.exp(), sampler_logps.exp()
    if measure == "tv":
        return (pi - mu).abs()
    not_pi, not_mu = (1 - pi).clamp(min=0), (1 - mu).clamp(min=0)  # a reported log-prob may round to above 0
    return mu * (sampler_logps - logps) + not_mu * ((not_mu + 1e-8) / (not_pi + 1e-8)).log()


def in_trust_region(
    logps: Tensor, sampler_logps: Tensor, advantages: Tensor, measure: Measure, low: float, high: float
) -> Tensor:
    """Return the mask M: False where a token has moved more than δ from the sampler, in its advantage's direction."""
    divergence = binary_divergence(logps.detach(), sampler_logps, measure)
    too_high = (advantages > 0) & (logps > sampler_logps) & (divergence > high)
    too_low = (advantages <= 0) & (logps < sampler_logps) & (divergence > low)
    return ~(too_high | too_low)


def masked_loss(logps: Tensor, sampler_logps: Tensor, advantages: Tensor, kept: Tensor, cap: float) -> Tensor:
    """Return −A · M · w · log π for each token, where w = min(π / μ, C) has no gradient."""
    weights = (logps.detach() - sampler_logps).clamp(max=20).exp().clamp(max=cap)
    return -torch.where(kept, advantages * weights, 0.0) * logps


class Dppo(Plugin):
    """Masks a token once its probability has moved too far from the sampler's, instead of clipping its ratio."""

    paper = "Rethinking the Trust Region in LLM Reinforcement Learning, arXiv 2602.04879"
    sourcing = "authors' code; matches their outputs. The defaults are those of verl's example"
    departures = ("The divergences over the sampler's top k tokens are not implemented.",)
    remedies = (Remedy("sampler-mismatch"),)

    divergence: Measure = "tv"
    """D: the total variation |π − μ|, or KL(μ‖π), on the two outcomes "this token" and "any other"."""
    delta_low: float | None = Field(None, gt=0)
    """δ for a token whose probability falls. By default 0.15 for `tv`, and 0.05 for `kl`."""
    delta_high: float | None = Field(None, gt=0)
    """δ for a token whose probability rises, with the same default."""
    ratio_cap: float = Field(10_000.0, ge=1)
    """C: the cap on the weight π / μ. A token whose weight is capped still gets a gradient."""

    def setup(self, run: Run) -> Needs:
        if run.on_policy and not run.args.use_vllm:
            run.warn(
                "with one update for each generation batch and no vLLM, no sampled token is ever masked, and the "
                "update is plain GRPO's. Raise num_iterations or steps_per_generation."
            )
        run.explain_idle("no rollout had a non-zero advantage")
        return Needs(all_rows=True, token_scope="row", traits=("corrects for the sampler",))

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        assert tokens.sampler_logps is not None
        default = _DEFAULT_DELTAS[self.divergence]
        low, high = self.delta_low or default, self.delta_high or default
        logps, sampler_logps = tokens.logps.float(), tokens.sampler_logps
        kept = in_trust_region(logps, sampler_logps, tokens.advantages, self.divergence, low, high)

        advantaged = tokens.mask & (tokens.advantages != 0)
        run.count("tokens_trained", (advantaged & kept).sum())
        run.log("masked_share", (advantaged & ~kept).sum() / advantaged.sum().clamp(min=1), weight=advantaged.sum())
        return masked_loss(logps, sampler_logps, tokens.advantages, kept, self.ratio_cap)
