"""KL-Cov: add a KL penalty on the tokens whose log-prob and advantage covary most.

These tokens are called "held", because the penalty holds them close to the policy that sampled them.
"""

from typing import Literal

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Needs, Plugin, Remedy, Run, Tokens, UsageError
from trl_ext.kernels import select_in_window, token_covariance
from trl_ext_entropy.quota import warn_if_below_one_token

_HELD = "kl-cov/held"


def tokens_to_hold(logps: Tensor, advantages: Tensor, mask: Tensor, ratio: float) -> Tensor:
    """Return a mask of the max(1, floor(ratio · N)) tokens with the largest (A − Ā)(l − l̄)."""
    covariance = token_covariance(advantages, logps.detach(), mask)
    return select_in_window(covariance, mask, -covariance, -torch.inf, torch.inf, ratio)


def held_loss(log_ratio: Tensor, advantages: Tensor, held: Tensor, coefficient: float) -> Tensor:
    """Return the unclipped loss −A · ρ, plus β · |log ρ| on the held tokens."""
    return -advantages * log_ratio.exp() + coefficient * held * log_ratio.abs()


class KlCov(Plugin):
    """Slows entropy collapse with a penalty on the few tokens of highest covariance, in place of PPO's clip."""

    paper = "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models, arXiv 2505.22617"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "By default the means and the number of tokens to penalise are computed over the generation batch, and "
        "tokens are chosen once, from the log-probs at generation. `scope: micro_batch` is the authors' rule.",
        "If no token has an advantage, none is penalised. The authors' code penalises an arbitrary one.",
        "`ratio` is a fraction, as in verl. The authors' option is in percent: their 0.2 is 0.002.",
    )
    remedies = (Remedy("entropy-collapse", needs="several steps on each batch"),)

    ratio: float = Field(2e-3, gt=0, le=1)
    """The fraction of all tokens to penalise. At least one token is chosen."""
    coefficient: float = Field(1.0, gt=0)
    """β: the weight of the penalty."""
    scope: Literal["batch", "micro_batch"] = "batch"
    """Where the means and `ratio` apply: over the generation batch, or over one micro-batch on one rank."""

    _held_in_checkpoint: Tensor | None = PrivateAttr(None)
    """Checkpoints of release 0.1 store the held tokens of an unfinished batch here, instead of on the rollouts."""

    def setup(self, run: Run) -> Needs:
        if run.on_policy:
            raise UsageError(
                "with one update per generation batch the policy has not changed since sampling, so the penalty is "
                "always 0. Set num_iterations to 2 or more, or steps_per_generation above "
                "gradient_accumulation_steps."
            )
        if self.scope == "micro_batch" and run.args.per_device_train_batch_size == 1:
            raise UsageError(
                "in a micro-batch of one rollout every covariance is 0. Raise per_device_train_batch_size, or set "
                "`scope: batch`."
            )
        warn_if_below_one_token(self.ratio, self.scope, run)
        if self.scope == "micro_batch":
            return Needs(all_rows=True, token_scope="micro_batch", unused_hooks=("token_values",))
        return Needs(all_rows=True, token_scope="row")

    def token_values(self, tokens: Tokens, run: Run) -> dict[str, Tensor]:
        """With `scope: batch`, choose the tokens to hold in every update on this batch."""
        self._held_in_checkpoint = None
        own = tokens.mask.new_tensor([[row.objective == run.name] for row in tokens.rollouts])
        return {_HELD: self._choose(tokens, tokens.mask & own, run)}

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        if self.scope == "micro_batch":
            held = self._choose(tokens, tokens.mask, run)
        else:
            held = tokens.values(_HELD, missing=self._held_from_checkpoint(tokens)) > 0
        log_ratio = torch.where(tokens.mask, tokens.logps - tokens.old_logps, 0.0)
        run.log("drift", log_ratio.abs().sum() / tokens.mask.sum().clamp(min=1), weight=tokens.mask.sum())
        return held_loss(log_ratio, tokens.advantages, held, self.coefficient)

    def state_dict(self) -> Tensor | None:
        return self._held_in_checkpoint

    def load_state_dict(self, state: Tensor | None) -> None:
        self._held_in_checkpoint = state

    def _choose(self, tokens: Tokens, mask: Tensor, run: Run) -> Tensor:
        """Choose the tokens to hold. If no token has an advantage, all covariances are 0 and none is chosen."""
        has_advantage = (mask & (tokens.advantages != 0)).any()
        held = tokens_to_hold(tokens.logps, tokens.advantages, mask, self.ratio) & has_advantage
        run.count("tokens_held", held.sum())
        return held

    def _held_from_checkpoint(self, tokens: Tokens) -> Tensor | float:
        """Return these rollouts' rows of `_held_in_checkpoint`, or 0 if it does not cover them."""
        table, width = self._held_in_checkpoint, tokens.mask.shape[1]
        if table is None or width > table.shape[1] or int(tokens.rows.max()) >= len(table):
            return 0.0
        return table.to(tokens.logps)[tokens.rows, :width]
