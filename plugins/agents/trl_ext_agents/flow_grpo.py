"""Flow-GRPO: every turn of an episode is a sample of its own, and carries the episode's reward."""

from typing import Literal

from torch import Tensor

from trl_ext import Group, Needs, Plugin, Rollout, Run, Tokens, UsageError
from trl_ext.kernels import pad_rows
from trl_ext_agents.spread import EpisodeMean, episode_advantages


def nested_weights(row: Rollout) -> tuple[float, ...]:
    """Return token weights that turn a mean over the rollout's n tokens into a mean over its T turns.

    Each token of turn t gets n / (T · n_t). Only unmasked tokens count, and only the turns that have any.
    """
    lengths = [sum(row.mask[turn.start : turn.end]) for turn in row.turns]
    turns = sum(length > 0 for length in lengths)
    return row.per_token([sum(lengths) / (turns * length) if length else 0.0 for length in lengths])


class FlowGrpo(Plugin):
    """Treats each turn as a sample that carries its episode's reward, and standardises over all turns."""

    paper = "Flow-GRPO (AgentFlow), arXiv 2510.05592"
    sourcing = "authors' code; matches their outputs. The paper's form, which the options give, is second-hand"
    departures = (
        "An episode's turns stay in one update and one micro-batch. The authors shuffle them apart.",
        "The divisor follows `scale_rewards`, with TRL's ε of 1e-4 in place of 1e-6.",
        "An episode that cannot be scored is left out, where the authors give it the reward 0.",
    )

    episode_mean: EpisodeMean = "turns"
    """Whether μ and σ count an episode once per turn, as in the authors' code, or once, as in the paper."""
    loss_mean: Literal["tokens", "nested"] = "tokens"
    """`tokens` averages as `loss_type` does. `nested`, the paper's, averages over tokens, turns, then episodes."""

    def setup(self, run: Run) -> Needs:
        unused_hooks = []
        if self.episode_mean == "episodes":
            unused_hooks.append("estimate_advantages")  # that is GRPO's own advantage
        if self.loss_mean == "tokens":
            unused_hooks.append("token_weights")
        elif run.args.loss_type not in ("grpo", "sapo"):
            raise UsageError("`loss_mean: nested` needs a loss that is a mean over episodes. Set `loss_type: grpo`.")
        if len(unused_hooks) == 2:
            raise UsageError(
                "with `episode_mean: episodes` and `loss_mean: tokens` it is plain GRPO. For the paper's form, set "
                "`loss_mean: nested` too."
            )
        run.explain_idle("no group had both different rewards and an episode of several turns")
        return Needs(token_scope="row", unused_hooks=tuple(unused_hooks))

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[float]]:
        for group in groups:
            run.count("groups_reweighted", not group.flat and any(len(row.turns) > 1 for row in group.rollouts))
        return episode_advantages(groups, self.episode_mean, run.args.scale_rewards)

    def token_weights(self, tokens: Tokens, run: Run) -> Tensor:
        run.count("rows_reweighted", sum(row.has_advantage and len(row.turns) > 1 for row in tokens.rollouts))
        weights = [nested_weights(row) for row in tokens.rollouts]
        return pad_rows(weights, width=tokens.mask.shape[1], device=tokens.mask.device)
