"""ReMix: fill part of each early batch with recent groups, under a clip that is centred on the current policy."""

import math
from typing import Any

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Rollout, Run, Tokens, UsageError
from trl_ext.kernels import pad_rows


def shifted_clip_loss(logps: Tensor, start: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """−min(ρA, clip(ρ, c − ε, c + ε) · A), with ρ = π / μ and c = π_k / μ."""
    ratio, centre = (logps - old).exp(), (start - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(centre - low, centre + high) * advantages)


def base_share(batch: int, start: int) -> float:
    """λ: 1 up to `start`, then a tenth less every ten batches, down to a half."""
    return max(1 - 0.1 * math.ceil(max(batch - start, 0) / 10), 0.5)


def _start_logps(tokens: Tokens) -> Tensor:
    """log π_k: as noted on a replayed row. A fresh row was sampled by π_k, so there it is the old log-prob."""
    noted = [row.meta.get("start_logps", ()) for row in tokens.rollouts]
    padded = pad_rows(noted, math.nan, width=tokens.mask.shape[1], device=tokens.mask.device)
    return torch.where(tokens.mask & ~padded.isnan(), padded, tokens.old_logps)


class Remix(Plugin):
    """Generates fewer prompts early in the run, and makes up each batch with groups from the last few."""

    paper = "ReMix, arXiv 2507.06892"
    sourcing = "second-hand: a third party's notes; not a verified reproduction"
    departures = (
        "The reference model is not replaced when mixing ends. For that, start a new run from that checkpoint.",
        "The KL penalty's second anchor is the policy at the start of this batch, not of the one before.",
        "That anchor is part of the objective: token weights scale it, and rows with another objective lack it.",
        "Whole groups are replayed, chosen uniformly, with their own baselines. The notes do not say how it is done.",
    )

    share: float = Field(0.4, gt=0, lt=1)
    """p: the share of a batch's groups that are replayed."""
    window: int = Field(2, ge=1, le=1000)
    """N: the earlier batches that they come from."""
    mixing_batches: int = Field(50, ge=0)
    """T: the generation batches after which all groups are fresh."""
    convex_from: int = Field(50, ge=0)
    """The batch after which the KL penalty, if `beta` is above 0, shifts from the reference to the recent policy."""

    _batch: int = PrivateAttr()
    _history: list[list[tuple[int, list[Rollout]]]] = PrivateAttr()
    """For each of the last N batches, its groups as prompt ids and rollouts."""
    _due: int = PrivateAttr(0)
    """The groups that the current batch has still to take from the history."""

    def setup(self, run: Run) -> Needs:
        if self.mixing_batches and not self._wanted(run.batch_prompts):
            raise UsageError(f"no group of a batch of {run.batch_prompts} would be replayed. Raise that, or `share`.")
        self.load_state_dict({"batch": 0, "history": []})
        run.explain_idle("no batch came after another while mixing lasted")
        unused = () if run.args.beta else ("shape_advantages",)
        cost = "a forward pass over replayed rows, which saves generating them"
        return Needs(
            indexed_data=True,
            all_rows=True,
            token_scope="row",
            traits=("acts on first attempts",),
            unused_hooks=unused,
            cost=cost,
        )

    def count_prompts(self, count: int) -> int:
        self._batch += 1
        stored = sum(len(batch) for batch in self._history)
        self._due = min(self._wanted(count), stored)
        return count - self._due

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        stored = [group for batch in self._history for group in batch]
        positions = sorted(run.rng.permutation(len(stored))[: self._due])
        chosen = [stored[position] for position in positions]
        self._due = 0
        run.count("groups_replayed", len(chosen))

        # π_k, the policy at the start of this batch, is the centre of the clip.
        at_start = iter(run.logprobs([row for _, rows in chosen for row in rows]))
        for prompt_id, rows in chosen:
            marked = []
            for row in rows:
                marked.append(row.replace(origin=run.name, meta={**row.meta, "start_logps": next(at_start).logps}))
            groups.append(run.group(prompt_id, marked))
        return groups

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        """Scale TRL's KL penalty to β · λ · KL(π‖π_base). `objective` adds the other part."""
        share = base_share(self._batch, self.convex_from)
        run.count("batches_reanchored", share < 1)
        for i, group in enumerate(groups):
            groups[i] = group.with_rollouts([row.replace(kl_weight=row.kl_weight * share) for row in group.rollouts])
        return groups

    def end_step(self, trained: list[Group], run: Run) -> None:
        if self._batch >= self.mixing_batches:
            self._history = []
            return
        own = [group for group in trained if group.drawn]
        rows = iter(run.stamped([row for group in own for row in group.drawn]))
        kept = [(group.prompt_id, [next(rows) for _ in group.drawn]) for group in own]
        self._history = [*self._history, kept][-self.window :]

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        start = _start_logps(tokens)
        loss = shifted_clip_loss(tokens.logps, start, tokens.old_logps, tokens.advantages, *run.epsilons)
        if not run.args.beta:
            return loss
        # β · (1 − λ) · KL(π‖π_k). Each row's kl_weight already holds a factor of λ, which is divided out.
        share = base_share(self._batch, self.convex_from)
        weights = start.new_tensor([[row.kl_weight * run.args.beta * (1 - share) / share] for row in tokens.rollouts])
        gap = start - tokens.logps
        return loss + weights * (gap.exp() - gap - 1)

    def state_dict(self) -> dict[str, Any]:
        return {"batch": self._batch, "history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batch, self._history = state["batch"], state["history"]

    def _wanted(self, count: int) -> int:
        """How many of a batch's `count` groups to replay. One at least stays fresh."""
        return min(round(self.share * count), count - 1)
