"""max@k: optimise the expected best reward among k samples."""

import math
from collections.abc import Sequence

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Run, Surrogate, Tokens, UsageError


def best_of_k_rewards(rewards: Sequence[float], k: int, drifts: Sequence[float] | None = None) -> list[float]:
    """Return r̃_i = Σ (1 + Σ_I δ) · max_I r / C(n, k), summed over the subsets I of size k that contain i.

    In closed form, with the rewards in ascending order, r̃_i = Σ_{j ≥ i} w_ij · r_j / C(n, k). Ranks count from 0 here,
    and from 1 in the paper. `drifts` are the δ: each rollout's importance ratio minus 1, which is 0 on-policy.
    """
    n = len(rewards)
    k = min(k, n)
    order = sorted(range(n), key=lambda row: rewards[row])
    deltas = [drifts[row] if drifts else 0.0 for row in order]
    below = [math.fsum(deltas[:j]) for j in range(n)]  # Σ_{l < j} δ_l

    def share(a: int, b: int) -> float:
        """Return C(a, b) / C(n, k)."""
        return math.comb(a, b) / math.comb(n, k) if 0 <= b <= a else 0.0

    def weight(i: int, j: int) -> float:
        """Return w_ij / C(n, k): the weight of the subsets that contain rank i, and whose best has rank j."""
        if i == j:
            return share(i, k - 1) * (1 + deltas[i]) + share(i - 1, k - 2) * below[i]
        return share(j - 1, k - 2) * (1 + deltas[i] + deltas[j]) + share(j - 2, k - 3) * (below[j] - deltas[i])

    shaped = [0.0] * n
    for i, row in enumerate(order):
        shaped[row] = math.fsum(weight(i, j) * rewards[order[j]] for j in range(i, n))
    if drifts and any(drifts):
        return shaped

    # Equal rewards tie in the formula, and so do the k lowest. Keep them exactly equal despite rounding.
    by_reward = {rewards[row]: shaped[row] for row in order}
    kth_lowest = rewards[order[k - 1]]
    return [by_reward[max(reward, kth_lowest)] for reward in rewards]


class MaxAtK(Plugin):
    """Rewards each rollout for what it adds to the best of k, which keeps the samples diverse."""

    paper = "The Best of N Worlds, arXiv 2510.23393"
    sourcing = "the paper's formula; the authors publish no code"
    departures = (
        "The paper's k and δ_max are unknown. By default k is half the group, and the on-policy form is used.",
        "The off-policy form also applies PPO's ratio and clipping, which the paper does not mention.",
        "The off-policy form skips a group that has zero variance at δ = 0. Standardising would otherwise turn its "
        "tiny differences in δ into full-size advantages.",
    )

    k: int | None = Field(None, ge=2)
    """The k of max@k. By default half of num_generations, and at least 2."""
    max_drift: float | None = Field(None, gt=0, le=1)
    """δ_max. Setting it picks the off-policy form, which recomputes the advantages at every update."""

    _advantages: Tensor = PrivateAttr()

    def setup(self, run: Run) -> Needs:
        if self._k(run) >= run.args.num_generations:
            raise UsageError(
                f"with k = {self._k(run)} all rollouts of a group would tie. Raise num_generations above k."
            )
        run.explain_idle("every group had zero variance")
        if self.max_drift is None:
            return Needs(total_reward=True, traits=("ranks rewards",), unused_hooks=("start_update", "objective"))
        if run.on_policy:
            raise UsageError(
                "with one update per generation batch δ is 0, so max_drift has no effect. Raise num_iterations, or "
                "drop max_drift."
            )
        if run.args.scale_rewards != "group":
            raise UsageError("the off-policy form standardises each group. Set `scale_rewards: group`.")
        return Needs(
            total_reward=True,
            all_rows=True,
            token_scope="row",
            whole_groups=True,
            traits=("ranks rewards",),
            after=("shape_rewards",),
            conflicts=("estimate_advantages", "shape_advantages"),
            cost="a forward pass before each update",
        )

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        """Replace each reward with r̃, from which the core computes advantages. This is the on-policy form."""
        two_valued = max((len(set(group.total_rewards)) for group in groups), default=0) == 2
        if two_valued and run.args.scale_rewards == "group" and self.max_drift is None:
            run.warn(
                "no group in a batch had more than two distinct rewards, and in that case standardising undoes most "
                "of the method. If your rewards are 0 or 1, set `scale_rewards: none`."
            )
        for group in groups:
            run.count("groups_reshaped", not group.flat)
        return [self._reshape_rewards(group, run) for group in groups]

    def start_update(self, tokens: Tokens, run: Run) -> None:
        """For the off-policy form, recompute r̃ with δ = π(y) / π_old(y) − 1, and standardise it in each group."""
        limit = self.max_drift or 0.0
        log_ratios = torch.where(tokens.mask, tokens.logps - tokens.old_logps, 0.0).sum(dim=1)
        drifts = log_ratios.expm1().clamp(-limit, limit).tolist()

        members: dict[int, list[int]] = {}
        for i, group in enumerate(tokens.groups.tolist()):
            if "raw_reward" in tokens.rollouts[i].meta:
                members.setdefault(group, []).append(i)

        rows = tokens.rows.tolist()
        advantages = torch.full((max(rows) + 1, 1), math.nan)  # NaN means: keep the existing advantage
        for part in members.values():
            if len({tokens.rollouts[i].reward for i in part}) < 2:  # the shaped rewards are all equal
                continue
            raw = [tokens.rollouts[i].meta["raw_reward"] for i in part]
            shaped = torch.tensor(best_of_k_rewards(raw, self._k(run), [drifts[i] for i in part]), dtype=torch.float64)
            z_scores = (shaped - shaped.mean()) / (shaped.std() + 1e-4)
            advantages[[rows[i] for i in part], 0] = z_scores.float()
        self._advantages = advantages.to(tokens.mask.device)

    def objective(self, tokens: Tokens, run: Run) -> Surrogate:
        """Return PPO's clipped loss with the advantages from `start_update`. This is the off-policy form."""
        recomputed = self._advantages[tokens.rows]
        advantages = torch.where(recomputed.isnan(), tokens.advantages, recomputed)
        low, high = run.epsilons
        return Surrogate(tokens.logps - tokens.old_logps, advantages, 1 - low, 1 + high)

    def _reshape_rewards(self, group: Group, run: Run) -> Group:
        """Replace the group's rewards with r̃, and keep the raw rewards in `meta` for the off-policy form."""
        rows = list(group.rollouts)
        raw = {i: row.reward or 0.0 for i, row in enumerate(rows) if row.awaits_advantage}
        if not raw:
            return group
        shaped = best_of_k_rewards(list(raw.values()), self._k(run))
        for i, reward in zip(raw, shaped, strict=True):
            rows[i] = rows[i].replace(reward=reward, meta={**rows[i].meta, "raw_reward": raw[i]})
        return group.with_rollouts(rows)

    def _k(self, run: Run) -> int:
        return self.k or max(int(run.args.num_generations) // 2, 2)
