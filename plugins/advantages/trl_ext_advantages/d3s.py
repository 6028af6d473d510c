"""D³S: train on the rollouts whose advantages vary most, and on their tokens with the highest |A| · entropy."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trl_ext import Group, Needs, Plugin, Rollout, Run

_Place = tuple[int, int]
"""The index of a rollout's group, and the rollout's index in that group."""


def most_varied(values: Sequence[float], size: int) -> list[int]:
    """Return the indices of the `size` values that have the largest variance.

    That subset consists of the a lowest values and the size − a highest, for some a.
    """
    size = min(size, len(values))
    order = np.argsort(values, kind="stable")
    ascending = np.asarray(values)[order]
    lows = np.arange(size + 1)

    def subset_sums(terms: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return, for each a, the sum of the first a terms and the last size − a."""
        running = np.concatenate([[0.0], terms.cumsum()])
        return np.asarray(running[lows] + running[-1] - running[len(values) - size + lows])

    variances = size * subset_sums(ascending**2) - subset_sums(ascending) ** 2  # times size²
    low = int(variances.round(9).argmax())  # rounded, so that the first of equal variances wins
    lowest, highest = order[:low], order[len(values) - size + low :]
    return sorted(lowest.tolist() + highest.tolist())


def top_tokens(scores: NDArray[np.float64], mask: NDArray[np.bool_], share: float) -> NDArray[np.bool_]:
    """Return a mask of the highest-scoring `share` of the tokens under `mask`, with at least one token.

    Ties go to earlier tokens. Tokens that follow the same text differ only by rounding, so near-equal scores count as
    ties too.
    """
    count = max(round(share * mask.sum()), 1)
    scores = np.where(mask, scores, -np.inf)
    last_kept = np.sort(scores)[-count]
    best_first = np.argsort(-np.where(np.isclose(scores, last_kept, rtol=1e-4), last_kept, scores), kind="stable")
    kept = np.zeros_like(mask)
    kept[best_first[:count]] = True
    return kept & mask


def scheduled(initial: float, final: float, progress: float) -> float:
    """Interpolate linearly from `initial` to `final`. This is the schedule of both n and K."""
    return (1 - progress) * initial + progress * final


class D3s(Plugin):
    """Trains on the most informative rollouts and tokens, and keeps more of them as the run goes on."""

    paper = "D³S, arXiv 2509.22115"
    sourcing = "second-hand: a third party's notes; not a verified reproduction"
    departures = (
        "The defaults are unverified. The subset's size, tie-breaking and the loss normalisation are our "
        "interpretation.",
        "Tokens are chosen once per batch, from the entropy at generation. Rollouts that have another plugin's "
        "objective are kept whole.",
    )

    initial_rows: int | None = Field(None, ge=2)
    """n_init: the rollouts kept per prompt at the start. By default a quarter of num_generations, and at least 2."""
    final_rows: int | None = Field(None, ge=2)
    """n_final: the rollouts kept per prompt at the end of the run. By default all."""
    initial_tokens: float = Field(0.05, gt=0, le=1)
    """K_init: the fraction of those rollouts' tokens that is kept at the start."""
    final_tokens: float = Field(0.2, gt=0, le=1)
    """K_final: the fraction of their tokens that is kept at the end of the run."""
    scope: Literal["batch", "group"] = "batch"
    """Whether the variance is maximised over the whole batch or within each group."""

    def setup(self, run: Run) -> Needs:
        if run.args.loss_type not in ("dapo", "cispo", "vespo"):
            run.warn(
                f"with `loss_type: {run.args.loss_type}`, dropped rollouts still count in the loss's denominator. "
                "With `loss_type: dapo` they do not."
            )
        keeps_rows = (
            "it keeps all tokens of the rollouts that {other} adds, so those rollouts get far more weight than usual."
        )
        return Needs(
            traits=("compares rows", "masks tokens"),
            cautions={"gives rows their own loss": keeps_rows},
            after=("reweights advantages", "scores subgroups", "rewards spans"),  # it chooses by the final advantages
        )

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        candidates: dict[_Place, Rollout] = {}
        for i, group in enumerate(groups):
            for j, row in enumerate(group.rollouts):
                if any(row.mask) and row.objective is None:
                    candidates[i, j] = row

        chosen = self._choose_rows(candidates, run)
        masks = dict(zip(chosen, self._choose_tokens([candidates[place] for place in chosen], run), strict=True))

        rows = [list(group.rollouts) for group in groups]
        tokens_dropped = 0
        for (i, j), row in candidates.items():
            no_tokens = [False] * len(row.mask)  # an unchosen rollout stays in its group, fully masked
            rows[i][j] = row.replace(mask=masks.get((i, j), no_tokens))
            tokens_dropped += sum(row.mask) - sum(rows[i][j].mask)
        run.count("rows_dropped", len(candidates) - len(chosen))
        run.count("tokens_dropped", tokens_dropped)
        return [group.with_rollouts(own) for group, own in zip(groups, rows, strict=True)]

    def _choose_rows(self, candidates: dict[_Place, Rollout], run: Run) -> list[_Place]:
        """Choose n rollouts per prompt, so that their advantages vary most within `scope`."""
        size = int(run.args.num_generations)
        initial = self.initial_rows or max(size // 4, 2)
        final = self.final_rows or size
        rows_per_prompt = round(scheduled(initial, final, run.progress))

        pools: dict[int, list[_Place]] = {}
        for i, j in candidates:
            pool_number = i if self.scope == "group" else 0  # with batch scope there is a single pool
            pools.setdefault(pool_number, []).append((i, j))
        chosen = []
        for pool in pools.values():
            prompts = len({i for i, _ in pool})
            advantages = [candidates[place].mean_advantage for place in pool]
            chosen += [pool[position] for position in most_varied(advantages, rows_per_prompt * prompts)]
        return chosen

    def _choose_tokens(self, rows: Sequence[Rollout], run: Run) -> list[NDArray[np.bool_]]:
        """Return a mask for each rollout, keeping the top fraction K of all these rollouts' tokens by |A| · H."""
        if not rows:
            return []
        scores = [
            np.abs(row.advantage or 0.0) * np.asarray(policy.entropy)
            for row, policy in zip(rows, run.logprobs(rows), strict=True)
        ]
        share = scheduled(self.initial_tokens, self.final_tokens, run.progress)
        kept = top_tokens(np.concatenate(scores), np.concatenate([row.mask for row in rows]), share)
        row_ends = np.cumsum([len(row.mask) for row in rows])
        return np.split(kept, row_ends[:-1])
