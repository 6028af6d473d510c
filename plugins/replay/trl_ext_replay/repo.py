"""RePO: train on earlier rollouts of the same prompt, as well as newly sampled ones."""

import math
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr, model_validator

from trl_ext import Buffer, BufferSize, EarlierRuns, Group, Needs, Plugin, Rollout, Run
from trl_ext_replay.selection import Strategy, select


class Replay(Plugin):
    """Adds stored rollouts of each prompt to its update, with an importance ratio to the policy that sampled them."""

    paper = "RePO: Replay-Enhanced Policy Optimization, arXiv 2506.09340"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "Fresh and replayed rollouts are normalised together. Under bnpo, the authors normalise them separately.",
        "The KL penalty, on fresh rollouts only, is also normalised by loss_type. The authors take its token mean.",
        "Selection uses the weighted total reward. Unscorable rollouts are not stored. The buffer has a token limit.",
    )

    replay_strategy: Strategy = "highest_k"
    """How stored rollouts are chosen. `all` ignores num_replays."""
    num_replays: int = Field(8, ge=1)
    """K: the maximum number of rollouts to replay for a prompt."""
    min_cache_to_replay: int = Field(16, ge=1)
    """How many stored rollouts a prompt needs before any is replayed."""
    max_cache_size: int = Field(16, ge=1)
    """How many rollouts are kept for each prompt. The oldest are evicted first."""
    adv_norm_mode: Literal["split", "mixed"] = "split"
    """Whether replayed rollouts have their own baseline (`split`), or share one with the fresh rollouts (`mixed`)."""
    off_policy_loss_coef: float = Field(1.0, ge=0)
    """λ: the weight of the replayed rollouts' loss."""
    max_buffer_tokens: BufferSize = 20_000_000
    earlier_runs: EarlierRuns = ()

    _buffer: Buffer = PrivateAttr()

    @model_validator(mode="after")
    def _can_have_an_effect(self) -> Self:
        if self.min_cache_to_replay > self.max_cache_size:
            raise ValueError(
                f"min_cache_to_replay ({self.min_cache_to_replay}) exceeds max_cache_size ({self.max_cache_size}), "
                "so nothing would ever be replayed"
            )
        most = self.max_cache_size if self.replay_strategy == "all" else min(self.num_replays, self.max_cache_size)
        if self.adv_norm_mode == "split" and most == 1:
            raise ValueError(
                "a single replayed rollout cannot have its own baseline; raise num_replays, or use `adv_norm_mode: "
                "mixed`"
            )
        return self

    def setup(self, run: Run) -> Needs:
        self.load_state_dict({})
        visits = math.ceil(self.min_cache_to_replay / run.args.num_generations)
        rule = (
            f"replay starts at a prompt's visit number {visits + 1} (min_cache_to_replay is {self.min_cache_to_replay})"
        )
        run.explain_idle(f"no prompt came up often enough: {rule}")
        if run.epochs is not None and run.epochs <= visits and not self.earlier_runs:
            run.warn(
                f"{rule}, but this run lasts {run.epochs:.3g} epochs. Unless prompts recur sooner, train for longer."
            )
        return Needs(
            indexed_data=True,
            unused_hooks=() if self.earlier_runs else ("filter_prompts",),
            cost=f"training on up to {self.num_replays} stored rollouts for each prompt",
        )

    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        self._buffer.fill_from(self.earlier_runs, run)
        if not run.step and max(map(len, self._buffer.values())) < self.min_cache_to_replay:
            run.warn("no prompt has enough rollouts from earlier_runs to start with. Lower min_cache_to_replay.")
        return candidates

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        result = []
        for group in groups:
            rows = self._choose(group, run)
            run.count("rows_added", len(rows))
            for row in rows:
                run.log("age", run.step - row.step)
            if self.adv_norm_mode == "split":
                result += [group, group.sibling(rows)]
            else:
                result.append(group.with_rollouts([*group.rollouts, *rows]))
        return result

    def end_step(self, drawn: list[Group], run: Run) -> None:
        """Store the scored rollouts with their log-probs."""
        scored = [[row for row in group.rollouts if row.reward is not None] for group in drawn]
        stamped = iter(run.stamped([row for rows in scored for row in rows]))
        for group, rows in zip(drawn, scored, strict=True):
            self._buffer.add(group.prompt_id, [next(stamped) for _ in rows])
        self._buffer.report(run)

    def state_dict(self) -> dict[int, list[Rollout]]:
        return dict(self._buffer)

    def load_state_dict(self, state: dict[int, list[Rollout]]) -> None:
        self._buffer = Buffer(self.max_buffer_tokens, self.max_cache_size, state)

    def _choose(self, group: Group, run: Run) -> list[Rollout]:
        """Choose the stored rollouts to replay with a group, and give each the weight λ and no KL penalty."""
        queue = self._buffer.get(group.prompt_id, [])
        if len(queue) < self.min_cache_to_replay or not group.drawn:
            return []
        positions = select(self.replay_strategy, [row.reward or 0.0 for row in queue], self.num_replays, run.rng)
        return [queue[i].replace(origin=run.name, weight=self.off_policy_loss_coef, kl_weight=0.0) for i in positions]
