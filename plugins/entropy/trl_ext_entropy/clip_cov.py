"""Clip-Cov: drop the gradient of a few tokens whose log-prob and advantage covary strongly."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from trl_ext import Finding, History, Needs, Plugin, Remedy, Run, Tokens, UsageError
from trl_ext.kernels import masked_row_mean, select_in_window, token_covariance
from trl_ext_entropy.quota import warn_if_below_one_token

_CLIPPING_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


def already_clipped(log_ratio: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float) -> Tensor:
    """Return a mask of the tokens whose gradient PPO's clipping has already removed."""
    ratio = log_ratio.exp()
    return ((advantages > 0) & (ratio > 1 + epsilon_high)) | ((advantages < 0) & (ratio < 1 - epsilon_low))


def tokens_to_drop(
    logps: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clipped: Tensor,
    noise: Tensor,
    ratio: float,
    lower: float,
    upper: float,
) -> Tensor:
    """Pick max(1, floor(ratio · N)) random unclipped tokens with lower < (A − Ā)(l − l̄) < upper."""
    covariance = token_covariance(advantages, logps, mask)
    return select_in_window(covariance, mask, noise, lower, upper, ratio, allowed=~clipped)


class ClipCov(Plugin):
    """Slows entropy collapse by dropping the gradient of a few random high-covariance tokens."""

    paper = "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models, arXiv 2505.22617"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "By default the means and the number of tokens to drop are computed over the generation batch, and tokens "
        "are chosen once, from the log-probs at generation. `scope: micro_batch` is the authors' rule.",
    )
    remedies = (Remedy("entropy-collapse"),)

    ratio: float = Field(2e-4, gt=0, le=1)
    """The fraction of all tokens to drop. At least one is dropped, if any lies between `lower` and `upper`."""
    lower: float = Field(1.0, allow_inf_nan=True)
    """A token may be dropped only if its covariance is above this."""
    upper: float = Field(5.0, allow_inf_nan=True)
    """A token may be dropped only if its covariance is below this."""
    scope: Literal["batch", "micro_batch"] = "batch"
    """Where the means and `ratio` apply: over the generation batch, or over one micro-batch on one rank."""

    @model_validator(mode="after")
    def _window_is_open(self) -> Self:
        if not self.lower < self.upper:
            raise ValueError(f"lower ({self.lower}) must be below upper ({self.upper})")
        return self

    def setup(self, run: Run) -> Needs:
        if self.scope == "micro_batch" and run.args.per_device_train_batch_size == 1 and self.lower >= 0:
            raise UsageError(
                "in a micro-batch of one rollout every covariance is 0, so no token would ever be dropped. Raise "
                "per_device_train_batch_size, or set `scope: batch`."
            )
        moves_window = (
            "the window is meant for standardised advantages, and {other} changes which tokens fall between `lower` "
            "and `upper`."
        )
        if run.args.scale_rewards == "none":
            run.warn(moves_window.format(other="scale_rewards: none"))
        run.explain_idle(f"no token's covariance lay between {self.lower:g} and {self.upper:g}")
        warn_if_below_one_token(self.ratio, self.scope, run)
        return Needs(token_scope=self.scope, entropy=False, cautions={"reweights advantages": moves_window})

    def token_weights(self, tokens: Tokens, run: Run) -> Tensor:
        args = run.args
        if args.loss_type in _CLIPPING_LOSSES:
            log_ratio = tokens.logps - tokens.old_logps
            if args.importance_sampling_level == "sequence":
                log_ratio = masked_row_mean(log_ratio, tokens.mask)[:, None]
            clipped = already_clipped(log_ratio, tokens.advantages, *run.epsilons)
        else:
            clipped = torch.zeros_like(tokens.mask)
        dropped = tokens_to_drop(
            tokens.logps, tokens.advantages, tokens.mask, clipped, run.noise(tokens), self.ratio, self.lower, self.upper
        )
        count, total = dropped.sum(), tokens.mask.sum()
        run.count("tokens_dropped", count)
        run.log("dropped_share", count / total.clamp(min=1), weight=total)
        return (~dropped).float()

    def diagnose(self, history: History, run: Run) -> list[Finding]:
        """Report if too few tokens lie in the window to reach `ratio`. The default window suits a large vocabulary."""
        dropped = history.mean(f"{run.name}/dropped_share")
        if dropped is None or not 0 < dropped < self.ratio / 4:  # the core reports a plugin that drops none
            return []
        finding = Finding(
            name="narrow-window",
            evidence=f"{run.name} dropped {dropped:.2g} of the tokens, where `ratio` asks for {self.ratio:g}.",
            advice=f"Too few covariances lie between {self.lower:g} and {self.upper:g}. Reduce `lower`.",
            setting="lower",
            value=self.lower / 10 if self.lower > 0 else None,
        )
        return [finding]
