"""ReMix: fill part of each early batch with recent groups, under a clip that is centred on the current policy."""

import math
from typing import Any

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Rollout, Run, Snapshot, Tokens, UsageError
from trl_ext.kernels import pad_rows

_START, _ANCHOR = "start_logps", "anchor_logps"
"""The keys in `Rollout.values` of a rollout's log-probs under π_k and under π_(k−1)."""


def shifted_clip_loss(logps: Tensor, start: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Return −min(ρA, clip(ρ, c − ε, c + ε) · A), with ρ = π / μ and c = π_k / μ."""
    ratio, centre = (logps - old).exp(), (start - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(centre - low, centre + high) * advantages)


def base_share(batch: int, start: int) -> float:
    """Return λ: 1 up to batch `start`, then 0.1 less every ten batches, down to 0.5."""
    return max(1 - 0.1 * math.ceil(max(batch - start, 0) / 10), 0.5)


def _with_start_logps(groups: list[Group], run: Run) -> list[Group]:
    """Store log π_k, the centre of the clip, in each rollout that this plugin replays or that was sampled ahead."""

    def is_older(row: Rollout) -> bool:
        return row.origin == run.name or (row.fresh and row.behaviour_logps is not None)

    at_start = iter(run.logprobs([row for group in groups for row in group.rollouts if is_older(row)]))

    def mark(row: Rollout) -> Rollout:
        return row.replace(values={**row.values, _START: next(at_start).logps}) if is_older(row) else row

    return [group.with_rollouts([mark(row) for row in group.rollouts]) for group in groups]


def _start_logps(tokens: Tokens) -> Tensor:
    """Return log π_k. For a rollout that π_k sampled, that is its old log-prob. The others store it."""
    start = tokens.values(_START, missing=tokens.old_logps)
    in_meta = [row.meta.get(_START, ()) for row in tokens.rollouts]  # in a batch that an earlier release saved
    if not any(in_meta):
        return start
    padded = pad_rows(in_meta, math.nan, width=tokens.mask.shape[1], device=tokens.mask.device)
    return torch.where(tokens.mask & ~padded.isnan(), padded, start)


def _kl(logps: Tensor, anchor: Tensor) -> Tensor:
    """Return TRL's estimate of KL(π‖anchor) for each token."""
    gap = anchor - logps
    return gap.exp() - gap - 1


class Remix(Plugin):
    """Generates fewer groups early in the run, and fills each batch with groups from the last few batches."""

    paper = "ReMix, arXiv 2507.06892"
    sourcing = "second-hand: a third party's notes; not a verified reproduction"
    departures = (
        "`new_reference` and `lagged_anchor` are off by default, and the entropy term is TRL's `entropy_coef`. The "
        "recipe sets all three.",
        "Whole groups are replayed, chosen uniformly, with their own baselines. The notes do not give these details.",
    )

    share: float = Field(0.4, gt=0, lt=1)
    """p: the fraction of a batch's groups that are replayed."""
    window: int = Field(2, ge=1, le=1000)
    """N: how many earlier batches are kept for replay."""
    mixing_batches: int = Field(50, ge=0)
    """T: replay stops after this many generation batches."""
    convex_from: int = Field(50, ge=0)
    """The batch after which the KL penalty, if `beta` is above 0, shifts from the reference to the recent policy."""
    new_reference: bool = False
    """Whether the policy becomes the KL reference when replay stops. This keeps a copy of the trainable weights."""
    lagged_anchor: bool = False
    """Whether the recent policy is π_(k−1) instead of π_k. This keeps another copy of the trainable weights."""

    _batch: int = PrivateAttr()
    """How many batches have been built. While one is being built, its number is one more."""
    _history: list[list[tuple[int, list[Rollout]]]] = PrivateAttr()
    """For each of the last N batches, its groups as prompt ids and rollouts."""
    _due: int = PrivateAttr(0)
    """How many groups the current batch still has to take from the history."""

    def setup(self, run: Run) -> Needs:
        if self.mixing_batches and not self._wanted(run.batch_prompts):
            raise UsageError(
                f"no group would be replayed in a batch of {run.batch_prompts} prompts. Raise the batch size, or "
                "`share`."
            )
        self.load_state_dict({"batch": 0, "history": []})
        run.explain_idle("no batch had an earlier batch to replay within mixing_batches")
        if not run.args.beta and (self.new_reference or self.lagged_anchor):
            run.warn("new_reference and lagged_anchor act on the KL penalty, so they do nothing. Raise `beta` above 0.")
        run.warn_if_shorter(self.mixing_batches + 1, "batches", "Mixing never ends. Lower mixing_batches.")
        if run.args.beta:
            run.warn_if_shorter(
                self.convex_from + 1, "batches", "The KL penalty never shifts to the recent policy. Lower convex_from."
            )

        models, unused = {}, []
        cost = "a forward pass over replayed rollouts, instead of generating them"
        if not run.args.beta:
            unused.append("shape_advantages")
        if run.args.beta and self.new_reference:
            models["reference"] = Snapshot(reference=True)
        if run.args.beta and self.lagged_anchor:
            models["previous"] = Snapshot()
            cost += "; later, a forward pass of the previous batch's policy"
        else:
            unused.append("extra_loss")
        return Needs(
            indexed_data=True,
            all_rows=True,
            token_scope="row",
            traits=("acts on first attempts",),
            models=models,
            unused_hooks=tuple(unused),
            cost=cost,
        )

    def count_prompts(self, count: int, run: Run) -> int:
        if run.args.beta and self.new_reference and self._batch == self.mixing_batches:
            run.snapshot("reference")
            run.count("references_replaced", 1)
        stored = sum(len(batch) for batch in self._history)
        self._due = min(self._wanted(count), stored)
        return count - self._due

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        stored = [group for batch in self._history for group in batch]
        positions = sorted(run.rng.permutation(len(stored))[: self._due])
        chosen = [stored[position] for position in positions]
        self._due = 0
        run.count("groups_replayed", len(chosen))

        replayed = [run.group(prompt_id, [row.replace(origin=run.name) for row in rows]) for prompt_id, rows in chosen]
        return _with_start_logps([*groups, *replayed], run)

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        """Scale TRL's KL penalty to β · λ · KL(π‖π_base). `extra_loss` or `objective` adds the other part."""
        share = base_share(self._batch + 1, self.convex_from)
        run.count("batches_reanchored", share < 1)
        rows = [row.replace(kl_weight=row.kl_weight * share) for group in groups for row in group.rollouts]
        if self.lagged_anchor and share < 1:
            pairs = zip(rows, run.logprobs(rows, model="previous"), strict=True)
            rows = [row.replace(values={**row.values, _ANCHOR: anchor.logps}) for row, anchor in pairs]
        shaped = iter(rows)
        return [group.with_rollouts([next(shaped) for _ in group.rollouts]) for group in groups]

    def end_step(self, trained: list[Group], run: Run) -> None:
        self._batch += 1
        if run.args.beta and self.lagged_anchor and self._batch >= self.convex_from:
            run.snapshot("previous")  # this batch has not been trained on yet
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
        if not run.args.beta or self.lagged_anchor:
            return loss
        return loss + self._anchor_weights(tokens, run) * _kl(tokens.logps, start)

    def extra_loss(self, tokens: Tokens, run: Run) -> Tensor:
        """Return β · (1 − λ) · KL(π‖π_(k−1)), estimated as in TRL. It is 0 on a rollout without stored log π_(k−1)."""
        kl = _kl(tokens.logps, tokens.values(_ANCHOR, missing=tokens.logps.detach()))
        if run.args.use_bias_correction_kl:
            kl = kl * (tokens.logps - tokens.old_logps).exp()
        return self._anchor_weights(tokens, run) * kl

    def state_dict(self) -> dict[str, Any]:
        return {"batch": self._batch, "history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batch, self._history = state["batch"], state["history"]

    def _anchor_weights(self, tokens: Tokens, run: Run) -> Tensor:
        """Return β · (1 − λ) for each rollout. Its kl_weight already includes a factor of λ, which is divided out."""
        share = base_share(self._batch, self.convex_from)
        weight = run.args.beta * (1 - share) / share
        return tokens.logps.new_tensor([[row.kl_weight * weight] for row in tokens.rollouts])

    def _wanted(self, count: int) -> int:
        """Return how many of a batch's `count` groups to replay. At least one stays fresh."""
        return min(round(self.share * count), count - 1)
