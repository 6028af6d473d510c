"""D³S: train on the rows of most varied advantage, and on their tokens of highest |A| · H."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trl_ext import Group, Needs, Plugin, Rollout, Run


def most_varied(values: Sequence[float], size: int) -> list[int]:
    """The positions of the subset with the largest variance: the a lowest and the size − a highest, for the best a."""
    order, size = np.argsort(values, kind="stable"), min(size, len(values))
    ascending, lows = np.asarray(values)[order], np.arange(size + 1)

    def totals(terms: NDArray[np.float64]) -> NDArray[np.float64]:
        running = np.concatenate([[0.0], terms.cumsum()])
        return np.asarray(running[lows] + running[-1] - running[len(values) - size + lows])

    low = int((size * totals(ascending**2) - totals(ascending) ** 2).round(9).argmax())
    return sorted([*order[:low].tolist(), *order[len(values) - size + low :].tolist()])


def top_tokens(scores: NDArray[np.float64], mask: NDArray[np.bool_], share: float) -> NDArray[np.bool_]:
    """That share of the tokens under the mask, and one at least. Ties go to earlier ones."""
    kept = np.zeros_like(mask)
    kept[np.argsort(np.where(mask, -scores, np.inf), kind="stable")[: max(round(share * mask.sum()), 1)]] = True
    return kept & mask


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
        for name in sorted({"ahpo", "critique", "expo", "golf", "luffy"} & set(run.plugins)):
            run.warn(f"it keeps the rows of {name} whole, so they weigh far more than without it.")
        return Needs(after=("dcpo", "edge-advantage", "hbpo", "seed-grpo", "text2grad"))

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        size, p = int(run.args.num_generations), run.progress
        each = round((1 - p) * (self.initial_rows or max(size // 4, 2)) + p * (self.final_rows or size))
        rows = {(i, j): r for i, g in enumerate(groups) for j, r in enumerate(g.rollouts) if any(r.mask)}
        rows = {place: row for place, row in rows.items() if row.objective is None}
        pools: dict[int, list[tuple[int, int]]] = {}
        for place in rows:
            pools.setdefault(place[0] if self.scope == "group" else 0, []).append(place)
        chosen = [
            pool[at]
            for pool in pools.values()
            for at in most_varied([rows[place].mean_advantage for place in pool], each * len({i for i, _ in pool}))
        ]
        share = (1 - p) * self.initial_tokens + p * self.final_tokens
        masks = dict(zip(chosen, self._masks([rows[place] for place in chosen], share, run), strict=True))
        edited = {place: row.replace(mask=masks.get(place, [False] * len(row.mask))) for place, row in rows.items()}
        run.count("rows_dropped", len(rows) - len(chosen))
        run.count("tokens_dropped", sum(sum(row.mask) - sum(edited[place].mask) for place, row in rows.items()))
        return [
            g.with_rollouts([edited.get((i, j), r) for j, r in enumerate(g.rollouts)]) for i, g in enumerate(groups)
        ]

    def _masks(self, rows: Sequence[Rollout], share: float, run: Run) -> list[NDArray[np.bool_]]:
        if not rows:
            return []
        results = zip(rows, run.logprobs(rows), strict=True)
        scores = np.concatenate([np.abs(row.advantage or 0.0) * np.asarray(own.entropy) for row, own in results])
        kept = top_tokens(scores, np.concatenate([row.mask for row in rows]), share)
        return np.split(kept, np.cumsum([len(row.mask) for row in rows])[:-1])
