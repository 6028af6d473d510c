"""Rank-GRPO: in a list with one item per line, each rank has its own reward, advantage and ratio."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Rollout, Run, Tokens, UsageError

Table = NDArray[np.float64]
"""Shape `(rollouts of a group, ranks)`."""
_ROUNDING = 1e-6
"""Rewards are float32, so gains that differ by less than this share of the largest score are equal."""


def item_means(values: Tensor, items: Tensor, mask: Tensor, count: int) -> Tensor:
    """Return, for each token, the mean of `values` over its list item. A rollout has at most `count` items."""
    empty = values.new_zeros(len(values), count)
    sums = empty.scatter_add(1, items, torch.where(mask, values, 0.0))
    sizes = empty.scatter_add(1, items, mask.to(values.dtype))
    return (sums / sizes.clamp(min=1)).gather(1, items)


def _scored_total(row: Rollout, run: Run) -> float:
    """Return the rollout's total reward as the reward functions gave it, before any plugin changed it."""
    return sum(weight * (row.rewards.get(name) or 0.0) for name, weight in run.reward_weights.items())


class RankGrpo(Plugin):
    """Credits each item of a ranked list with what that item adds to the reward."""

    paper = "Rank-GRPO, arXiv 2510.20150"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "A rank's relevance is what its line adds to the run's reward. The authors match titles against a catalogue.",
        "As in the authors' code, the loss is a mean over tokens, where the paper's is over ranks.",
        "Groups that another plugin adds are not read as lists, and get GRPO's advantage and ratio.",
    )

    list_length: int = Field(20, ge=1, le=1000)
    """N: the items that a list should have. Later lines are overflow."""
    returns: Literal["exp_inf", "log_decay"] = "exp_inf"
    """A rank's reward: its own relevance, or the DCG of the list from that rank on."""
    exact_length_bonus: float = Field(0.1, ge=0)
    """The advantage of an end token on line N."""
    early_stop_penalty: float = Field(0.1, ge=0)
    """An end token before line N gets the negative of this as its advantage."""
    overflow_penalty: float = Field(0.1, ge=0)
    """Each token after line N gets the negative of this as its advantage."""

    _newlines: dict[int, int] = PrivateAttr(default_factory=dict)
    """A cache of the number of newlines in each token id."""

    def setup(self, run: Run) -> Needs:
        if run.args.scale_rewards == "batch":
            raise UsageError("it compares each rank within its group. Set scale_rewards to group or none.")
        self._newlines = {}
        run.explain_idle("the lists of a group never differed in what any rank added to the reward")
        loses_groups = "lists with equal totals can differ at each rank, and {other} may drop them."
        return Needs(
            all_rows=True,
            token_scope="row",
            traits=("acts on first attempts", "rewards spans", "reads one turn"),
            conflicts={"shape_rewards": "{other} changes a list's total, which cannot be split by rank. Remove one."},
            cautions={"keep_group": loses_groups, "drops flat groups": loses_groups},
            cost=f"the reward functions score up to {self.list_length} prefixes of each completion",
        )

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[Sequence[float] | float]]:
        prefixes = run.score([group.sibling(self._prefixes(group, run)) for group in groups])
        scores = [reward for group in prefixes for reward in group.total_rewards]
        if len(scores) > self.list_length and len(set(scores)) == 1:
            run.warn(
                f"every prefix of every list in a batch scored {scores[0]:g}, so no rank stands out. Unless the model "
                "cannot find any item yet, check the reward: reward_funcs must score a partial list, as list_hits "
                "does."
            )
        advantages: list[list[Sequence[float] | float]] = []
        for group, scored in zip(groups, prefixes, strict=True):
            if not group.drawn:
                advantages.append(self._rank_advantages(np.array(group.total_rewards)[:, None], run)[:, 0].tolist())
                continue
            by_rank = self._rank_advantages(self._rank_rewards(group, scored.rollouts, run), run)
            run.count("ranks_credited", int(np.count_nonzero(by_rank)))
            advantages.append([self._per_token(*pair, run) for pair in zip(group.rollouts, by_rank, strict=True)])
        return advantages

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        """Store each token's rank on its rollout, for `objective`."""

        def with_ranks(row: Rollout) -> Rollout:
            return row.replace(values={**row.values, run.name: self._ranks(row, run).tolist()})

        return [g.with_rollouts([with_ranks(row) for row in g.rollouts]) if g.drawn else g for g in groups]

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        """Return PPO's clipped loss, in which an item's tokens share the geometric mean of their ratios."""
        mask, width = tokens.mask, tokens.mask.shape[1]
        on_their_own = self.list_length + 1 + torch.arange(width, device=mask.device)
        items, count = tokens.values(run.name, missing=on_their_own).long(), self.list_length + 1 + width
        ratio = item_means(tokens.logps.detach() - tokens.old_logps, items, mask, count).exp()
        low, high = run.epsilons
        free, clipped = -ratio * tokens.advantages, -ratio.clamp(1 - low, 1 + high) * tokens.advantages
        # This equals the gradient through the mean, but gives each token its own term, so that token weights apply.
        slopes = item_means(torch.where(free >= clipped, free, 0.0), items, mask, count)
        return free.maximum(clipped) + slopes * (tokens.logps - tokens.logps.detach())

    def _ranks(self, row: Rollout, run: Run) -> NDArray[np.int64]:
        """Return each token's rank, which is the number of newlines before it. All overflow has the rank N."""
        for token in set(row.completion_ids).difference(self._newlines):
            self._newlines[token] = run.decode([token]).count("\n")
        newlines = np.array([self._newlines[token] for token in row.completion_ids], dtype=np.int64)
        before: NDArray[np.int64] = newlines.cumsum() - newlines
        return before.clip(max=self.list_length)

    def _cuts(self, row: Rollout, run: Run) -> list[int]:
        """Return the token position at which each rank ends, for the ranks that more tokens follow."""
        ends = np.searchsorted(self._ranks(row, run), np.arange(self.list_length), side="right")
        return [int(end) for end in ends if end < len(row.completion_ids)]

    def _prefixes(self, group: Group, run: Run) -> list[Rollout]:
        """Return unscored copies of the group's lists, cut after the first item, the second, and so on."""
        if not group.drawn:
            return []
        cut = [(row, row.completion_ids[:end]) for row in group.rollouts for end in self._cuts(row, run)]
        return [row.replace(completion_ids=ids, text=run.decode(ids), finished=False) for row, ids in cut]

    def _rank_rewards(self, group: Group, prefixes: Sequence[Rollout], run: Run) -> Table:
        """Return each rank's reward. A rank's relevance is the reward of the list with it, minus that without it."""
        scored, scores = iter(prefixes), np.zeros((len(group.rollouts), self.list_length + 1))
        for of_row, row in zip(scores, group.rollouts, strict=True):
            rewards = [next(scored).reward for _ in self._cuts(row, run)]
            for rank, reward in enumerate([*rewards, _scored_total(row, run)], 1):
                if reward is not None:
                    of_row[rank:] = reward
        # A change that another plugin made to the reward applies to the whole list, so every rank gets it.
        credits = [[(row.reward or 0.0) - _scored_total(row, run)] for row in group.rollouts]
        relevance = np.diff(scores) + credits
        differs = np.ptp(relevance, axis=0) > _ROUNDING * np.abs(scores).max()
        relevance = np.where(differs, relevance, 0.0)
        if self.returns == "exp_inf":
            return relevance
        discounted = relevance / np.log2(np.arange(self.list_length) + 2)
        return np.flip(np.flip(discounted, axis=1).cumsum(axis=1), axis=1)

    def _rank_advantages(self, rewards: Table, run: Run) -> Table:
        """Compute GRPO's advantages separately for each rank."""
        centred: Table = np.where(np.ptp(rewards, axis=0) > 0, rewards - rewards.mean(axis=0), 0.0)
        if run.args.scale_rewards == "none" or len(rewards) == 1:
            return centred
        spread: NDArray[np.float64] = rewards.std(axis=0, ddof=1)
        return centred / (spread + 1e-4)

    def _per_token(self, row: Rollout, by_rank: NDArray[np.float64], run: Run) -> list[float]:
        """Give each token its rank's advantage. Overflow and the end token get the length bonus or penalty instead."""
        ranks = self._ranks(row, run)
        advantages: list[float] = np.append(by_rank, -self.overflow_penalty)[ranks].tolist()
        if row.finished and ranks[-1] < self.list_length:
            is_exact = ranks[-1] == self.list_length - 1
            advantages[-1] = self.exact_length_bonus if is_exact else -self.early_stop_penalty
        return advantages
