"""REFUEL: regress the change in two replies' log-probs onto the difference that they made to the final reward."""

from collections import defaultdict
from statistics import fmean

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Rollout, Run, Tokens
from trl_ext.kernels import masked_row_mean
from trl_ext_agents.pairing import Fork, at_first_turn, by_branching, narrowed
from trl_ext_agents.spread import centred

_FORK, _CHOICES = "refuel_fork", "refuel_choices"
"""Keys of `Rollout.meta`: the index of the rollout's fork within its group (or None), and that fork's `choices`."""


def _masked_sum(per_token: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, per_token, 0.0).sum(dim=1)


def _has_other_loss(row: Rollout, run: Run) -> bool:
    return row.objective not in (None, run.name)


def _is_set_by_another_plugin(row: Rollout, run: Run) -> bool:
    """Return whether another plugin has set the rollout's advantage or loss, so that it cannot be paired."""
    return row.advantage is not None or _has_other_loss(row, run)


def _members(fork: Fork, number: int) -> list[Rollout]:
    notes = {_FORK: number, _CHOICES: fork.choices}
    return [narrowed(row, fork.turn).replace(meta={**row.meta, **notes}) for row in fork.rows]


def _centred_in_forks(group: Group) -> list[float]:
    """Return each reward minus the mean of its fork, or minus the group's mean if the rollout is in no fork."""
    members: defaultdict[int, list[int]] = defaultdict(list)
    for i, row in enumerate(group.rollouts):
        if row.meta[_FORK] is not None:
            members[row.meta[_FORK]].append(i)
    rewards = group.total_rewards
    advantages = centred(rewards)
    for indices in members.values():
        for i, value in zip(indices, centred([rewards[i] for i in indices]), strict=True):
            advantages[i] = value
    return advantages


class Refuel(Plugin):
    """Branches each episode at a random turn, and fits that turn's two replies to the gap between their rewards."""

    paper = "REFUEL, arXiv 2410.04612"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "Each of a prompt's `num_generations` episodes gets a branch, where the authors make one pair per prompt.",
        "A pair is weighted by the number of turns in the branched episode. The authors fix that number in advance.",
        "Where episodes cannot be branched, the loss is the mean over all pairs of a group's first turns.",
        "A reply that is cut off keeps its reward. For the authors' fixed penalty, use a reward function.",
    )

    eta: float = Field(1.0, gt=0)
    """η: the change in log-prob that a reward of 1 is worth."""
    kl_coef: float = Field(0.0, ge=0)
    """β: each reward loses β · log(π_old / π_ref) of the branching turn. Above 0, the reference model is loaded."""
    whiten_rewards: bool = False
    """Divide the rewards by their standard deviation over each update."""

    _targets: Tensor = PrivateAttr()
    """The regression target of each rollout's d in the current update, by its index in the generation batch."""
    _factors: Tensor = PrivateAttr()
    """The factor on each rollout's squared error, indexed in the same way."""

    def setup(self, run: Run) -> Needs:
        cost = "a forward pass before each update"
        if run.can_branch:
            cost = f"a second episode, branched at a random turn, for each one sampled, and {cost}"
        else:
            run.warn(
                "it pairs first turns only, and any later turn gets no loss. To branch at any turn, it needs tools or "
                "an environment_factory, and no rollout_func."
            )
        run.explain_idle("no two scored episodes began with the same context")
        return Needs(
            reference=self.kl_coef > 0,
            all_rows=True,
            token_scope="row",
            whole_groups=True,
            traits=("masks tokens",),
            conflicts={
                "masks tokens": "the loss needs all of a turn's tokens, and {other} masks some. Remove one.",
                "rewards spans": "the loss takes one reward for an episode, and {other} rewards spans. Remove one.",
            },
            after=("edit_groups",),  # a later plugin could break up the pairs
            cost=cost,
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        """Pair the rollouts, and mask each outside the turn where its pair diverges. Drop unpaired rollouts."""
        free = [g.with_rollouts([row for row in g.rollouts if not _is_set_by_another_plugin(row, run)]) for g in groups]
        forks = by_branching(free, run) if run.can_branch else [at_first_turn(group) for group in free]
        edited = []
        for group, unpaired, of_group in zip(groups, free, forks, strict=True):
            paired = [row for number, fork in enumerate(of_group) for row in _members(fork, number)]
            apart = [
                row.replace(meta={**row.meta, _FORK: None})
                for row in group.rollouts
                if _is_set_by_another_plugin(row, run)
            ]
            edited.append(group.with_rollouts(paired + apart))
            branches = len(of_group) if run.can_branch else 0
            run.count("rows_paired", len(paired))
            run.log("rows_unpaired", len(unpaired.rollouts) + branches - len(paired), total=True)
        return edited

    def estimate_advantages(self, groups: list[Group]) -> list[list[float]]:
        """Subtract each fork's mean reward. The loss uses only differences of rewards, so this does not change it."""
        return [_centred_in_forks(group) for group in groups]

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        """Weight each pair by the number of turns at which it could have branched, relative to the batch's mean.

        Each turn of a short episode is more likely to be chosen. Without the weight, a reply would be judged mostly by
        the continuations that end early.
        """
        choices = [row.meta[_CHOICES] for group in groups for row in group.rollouts if row.meta[_FORK] is not None]
        mean = fmean(choices or [1])

        def weighted(row: Rollout) -> Rollout:
            return row if row.meta[_FORK] is None else row.replace(weight=row.weight * row.meta[_CHOICES] / mean)

        groups = [group.with_rollouts([weighted(row) for row in group.rollouts]) for group in groups]
        size = self._usual_size(run)
        return run.rebalanced(groups, gain=4 * self.eta * size / (size - 1))

    def start_update(self, tokens: Tokens, run: Run) -> None:
        """Compute each rollout's regression target from the current policy, while whole forks are available.

        With u = d − η · R, a pair's residual is u_a − u_b. Its square, averaged over the pairs of n rollouts, equals
        the mean of 2n / (n − 1) · (u − ū)² over those rollouts. The gradient is the same if ū is held fixed.
        """
        numbers = [None if _has_other_loss(row, run) else row.meta[_FORK] for row in tokens.rollouts]
        forks = tokens.groups.new_tensor([-1 if number is None else number for number in numbers])
        is_paired = forks >= 0
        peers = (tokens.groups[:, None] == tokens.groups) & (forks[:, None] == forks) & is_paired
        sizes = torch.where(is_paired, peers.sum(dim=1), self._usual_size(run))

        advantages = masked_row_mean(tokens.advantages, tokens.mask)
        shifts = _masked_sum(tokens.logps - tokens.old_logps, tokens.mask)
        scaled_rewards = self.eta * self._rewards(tokens, advantages, is_paired)
        fork_means = masked_row_mean((shifts - scaled_rewards).expand_as(peers), peers)
        # An unpaired rollout keeps the advantage that another plugin gave it, as in REINFORCE.
        targets = torch.where(is_paired, scaled_rewards + fork_means, shifts + self.eta * advantages)

        blank = targets.new_zeros(int(tokens.rows.max()) + 1)
        self._targets = blank.index_put((tokens.rows,), targets)
        self._factors = blank.index_put((tokens.rows,), (2 * sizes / (sizes - 1).clamp(min=1)).to(blank.dtype))

    def objective(self, tokens: Tokens) -> Tensor:
        """Return ((d_a − d_b) − η · (R_a − R_b))² for each paired rollout, with d = Σ log(π / π_old) over the turn."""
        shifts = _masked_sum(tokens.logps - tokens.old_logps, tokens.mask)
        return self._factors[tokens.rows] * (shifts - self._targets[tokens.rows]) ** 2

    def _rewards(self, tokens: Tokens, advantages: Tensor, is_paired: Tensor) -> Tensor:
        """Return each rollout's reward R, up to a constant in each fork."""
        penalties = torch.zeros_like(advantages)
        if self.kl_coef:
            assert tokens.ref_logps is not None
            penalties = self.kl_coef * _masked_sum(tokens.old_logps - tokens.ref_logps, tokens.mask)
        if not self.whiten_rewards:
            return advantages - penalties
        whole = (advantages.new_tensor([row.reward or 0.0 for row in tokens.rollouts]) - penalties)[None]
        deviations = whole - masked_row_mean(whole, is_paired[None])
        variance = masked_row_mean(deviations**2, is_paired[None])
        return (advantages - penalties) / (variance + 1e-8).sqrt()

    def _usual_size(self, run: Run) -> int:
        """Return the number of rollouts in a complete fork."""
        return 2 if run.can_branch else max(int(run.args.num_generations), 2)
