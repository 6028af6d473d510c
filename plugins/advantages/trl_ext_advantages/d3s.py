"""D³S: train on the rows of most varied advantage, and on their tokens of highest |A| · H."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trl_ext import Group, Needs, Plugin, Rollout, Run

_Place = tuple[int, int]
"""The index of a row's group, and the row's index in that group."""


def most_varied(values: Sequence[float], size: int) -> list[int]:
    """The positions of the subset with the largest variance: the a lowest and the size − a highest, for the best a."""
    size = min(size, len(values))
    order = np.argsort(values, kind="stable")
    ascending = np.asarray(values)[order]
    lows = np.arange(size + 1)

    def subset_sums(terms: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each a, the sum of the first a terms and the last size − a."""
        running = np.concatenate([[0.0], terms.cumsum()])
        return np.asarray(running[lows] + running[-1] - running[len(values) - size + lows])

    variances = size * subset_sums(ascending**2) - subset_sums(ascending) ** 2  # times size²
    low = int(variances.round(9).argmax())  # rounded, so that the first of equal variances wins
    lowest, highest = order[:low], order[len(values) - size + low :]
    return sorted(lowest.tolist() + highest.tolist())


def top_tokens(scores: NDArray[np.float64], mask: NDArray[np.bool_], share: float) -> NDArray[np.bool_]:
    """The `share` of the tokens under the mask that score highest, and one at least.

    Ties go to earlier tokens. Tokens that follow the same text tie but for rounding, so that counts as a tie too.
    """
    count = max(round(share * mask.sum()), 1)
    scores = np.where(mask, scores, -np.inf)
    last_kept = np.sort(scores)[-count]
    best_first = np.argsort(-np.where(np.isclose(scores, last_kept, rtol=1e-4), last_kept, scores), kind="stable")
    kept = np.zeros_like(mask)
    kept[best_first[:count]] = True
    return kept & mask


def scheduled(initial: float, final: float, progress: float) -> float:
    """(1 − p) · initial + p · final: the schedule of both n and K."""
    return (1 - progress) * initial + progress * final


class D3s(Plugin):
    """Trains on a high-signal subset of the rows and of their tokens, which widens over the run."""

    paper = "D³S, arXiv 2509.22115"
    sourcing = "second-hand: a third party's notes; not a verified reproduction"
    departures = (
        "The defaults are unverified, and the subset's size, the ties and the normaliser are our own reading.",
        "Tokens are chosen once for a batch, from the entropy at generation. Rows with another's objective are kept.",
    )

    initial_rows: int | None = Field(None, ge=2)
    """n_init: the rows kept for each prompt at first. By default a quarter of num_generations, and 2 at least."""
    final_rows: int | None = Field(None, ge=2)
    """n_final: the same at the end. By default all."""
    initial_tokens: float = Field(0.05, gt=0, le=1)
    """K_init: the share of those rows' tokens kept at first."""
    final_tokens: float = Field(0.2, gt=0, le=1)
    """K_final: the same at the end."""
    scope: Literal["batch", "group"] = "batch"
    """Where the variance is maximised."""

    def setup(self, run: Run) -> Needs:
        if run.args.loss_type not in ("dapo", "cispo", "vespo"):
            run.warn(f"under {run.args.loss_type} dropped rows still count in the normaliser; under dapo they do not.")
        keeps_rows = "it keeps the rows of {other} whole, so they weigh far more than without it."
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
            no_tokens = [False] * len(row.mask)  # a row that was not chosen stays, with nothing to train on
            rows[i][j] = row.replace(mask=masks.get((i, j), no_tokens))
            tokens_dropped += sum(row.mask) - sum(rows[i][j].mask)
        run.count("rows_dropped", len(candidates) - len(chosen))
        run.count("tokens_dropped", tokens_dropped)
        return [group.with_rollouts(own) for group, own in zip(groups, rows, strict=True)]

    def _choose_rows(self, candidates: dict[_Place, Rollout], run: Run) -> list[_Place]:
        """The sample level: n rows for each prompt, whose advantages vary most within `scope`."""
        size = int(run.args.num_generations)
        initial = self.initial_rows or max(size // 4, 2)
        final = self.final_rows or size
        rows_per_prompt = round(scheduled(initial, final, run.progress))

        pools: dict[int, list[_Place]] = {}
        for i, j in candidates:
            pool_number = i if self.scope == "group" else 0  # in batch scope all the rows are in one pool
            pools.setdefault(pool_number, []).append((i, j))
        chosen = []
        for pool in pools.values():
            prompts = len({i for i, _ in pool})
            advantages = [candidates[place].mean_advantage for place in pool]
            chosen += [pool[position] for position in most_varied(advantages, rows_per_prompt * prompts)]
        return chosen

    def _choose_tokens(self, rows: Sequence[Rollout], run: Run) -> list[NDArray[np.bool_]]:
        """The token level: a mask for each row, which keeps the top share K of all these rows' tokens by |A| · H."""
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
