"""Humanline GRPO: the ratio is taken against a reference that follows the policy, and its logarithm is clamped."""

from pydantic import Field
from torch import Tensor

from trl_ext import Needs, Plugin, Run, Snapshot, Surrogate, Tokens

_SYNC_SHARE = 12 / 64
"""The paper syncs every 12 steps, and samples every 64."""


def clamped_surrogate(
    log_ratio: Tensor, advantages: Tensor, clamp: tuple[float, float], epsilons: tuple[float, float]
) -> Surrogate:
    """Return PPO's loss with ρ = exp(clamp(d, L, U)) and d = log π − log π_ref. Outside [L, U] it has no gradient."""
    low, high = epsilons
    return Surrogate(log_ratio.clamp(*clamp), advantages, 1 - low, 1 + high)


class Humanline(Plugin):
    """Learns from old samples, by clipping against a reference that is kept just behind the policy."""

    paper = "Humanline: Online Alignment as Perceptual Loss, arXiv 2509.24207"
    sourcing = "authors' code; matches their outputs. The paper's values are from a third party's notes"
    departures = (
        "Advantages and loss normalisation are TRL's. The authors compute a group's statistics within one "
        "micro-batch, and divide by the population standard deviation plus 0.01.",
        "Samples come from the policy, once every steps_per_generation steps. Training on a dataset of scored samples "
        "is not supported.",
        "By default, sync_every is 12/64 of the steps on a batch. That equals the paper's 12 only at 64 steps.",
    )

    log_ratio_low: float = Field(-1.5, lt=0)
    """L: a token whose log-prob is further than this below the reference's gets no gradient from the policy loss."""
    log_ratio_high: float = Field(1.5, gt=0)
    """U: a token whose log-prob is further than this above the reference's gets no gradient from the policy loss."""
    sync_every: int | None = Field(None, ge=1)
    """k: the policy is copied into the reference just before every k-th optimiser step.

    The default is 12/64 of the steps on one batch, as in the paper, and at least 1.
    """

    def setup(self, run: Run) -> Needs:
        steps_per_batch = run.args.steps_per_generation * run.args.num_iterations / run.args.gradient_accumulation_steps
        every = self.sync_every or max(round(_SYNC_SHARE * steps_per_batch), 1)
        run.warn_if_shorter(every + 1, "steps", f"The reference first moves after {every} steps. Lower sync_every.")
        run.explain_idle("no rollout had a non-zero advantage")
        return Needs(
            reference=True,
            models={"reference": Snapshot(every=every, reference=True)},
            all_rows=True,
            token_scope="row",
            cost="a copy of the trainable weights, and a forward pass with it for each update",
        )

    def objective(self, tokens: Tokens, run: Run) -> Surrogate:
        """Return the policy loss. The core adds the KL penalty, against the same reference and without the clamp."""
        assert tokens.ref_logps is not None
        log_ratio = tokens.logps - tokens.ref_logps
        advantaged = tokens.mask & (tokens.advantages != 0)
        clamped = advantaged & ((log_ratio < self.log_ratio_low) | (log_ratio > self.log_ratio_high))
        run.count("tokens_trained", (advantaged & ~clamped).sum())
        run.log("clamped_share", clamped.sum() / advantaged.sum().clamp(min=1), weight=advantaged.sum())
        return clamped_surrogate(log_ratio, tokens.advantages, (self.log_ratio_low, self.log_ratio_high), run.epsilons)
