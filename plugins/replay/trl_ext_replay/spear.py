"""SPEAR: self-imitation of good past rollouts is phased in, while a bonus for tool calls is phased out."""

import math
from typing import Any, Literal

from pydantic import Field, PrivateAttr

from trl_ext import BufferSize, Group, Needs, Plugin, Rollout, Run, UsageError
from trl_ext_replay.filters import is_unanswered, is_unreadable, kept_count, least_varied, most_repeats
from trl_ext_replay.good_rows import GoodRows
from trl_ext_replay.tool_bonus import bonus_weight, call_bonus, calling_turns


def replay_weight(step: int, warmup: int, final: float) -> float:
    """Return w(t) = λ · (1 − cos(π · t / T_warm)) / 2 up to T_warm, and then λ."""
    if warmup == 0:
        return final
    return final * (1 - math.cos(math.pi * min(step / warmup, 1))) / 2


def draw_size(survivors: int, most: int) -> int:
    """Return the largest power of two that does not exceed `survivors`, capped at `most`."""
    return min(most, 1 << (survivors.bit_length() - 1))


class Spear(Plugin):
    """Stores rollouts that beat their group, and imitates those that still beat the recent median."""

    paper = "SPEAR, arXiv 2509.22601"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "separate_steps, tool_bonus, require_tool_call and the filters are off by default. The recipe sets them.",
        "If the groups' median standard deviation is under a tenth of the rewards' range, the range is used instead.",
        "The definitions of unanswered (no marked answer) and unreadable (invalid UTF-8) are our own.",
    )

    replay_size: int | None = Field(None, ge=1)
    """N: the maximum number of rollouts in one replay, which starts when more than 1.5 N qualify.

    The default is the size of a generation batch.
    """
    baseline_size: int = Field(10_240, ge=1)
    """How many recent group means the baseline's median is taken over."""
    max_age: int = Field(5, ge=0)
    """τ: a rollout expires when it is this many batches older than the newest stored one."""
    decay: float | None = Field(None, gt=0, le=1)
    """If set, a replayed advantage is the stored advantage times this, instead of the reward minus the median."""
    coefficient: float = Field(1.0, gt=0)
    """λ: the final weight of the replayed rollouts."""
    warmup_batches: int = Field(300, ge=0)
    """The weight rises from 0 on a cosine schedule, over this many generation batches."""
    max_buffer_tokens: BufferSize = 20_000_000
    separate_steps: bool = False
    """Whether replayed rollouts are trained in extra optimiser steps after the batch, instead of joining it."""
    tool_bonus: Literal["none", "cosine", "constant"] = "none"
    """Adds μ · min(1, 0.1 · the turns that call a tool) to each reward. μ decays from 1 to 0, or stays at 1."""
    tool_bonus_batches: int = Field(200, ge=1)
    """T_tool: the generation batch at which the cosine reaches 0."""
    full_bonus_if_correct: bool = False
    """Whether a correct episode with any tool call gets the full bonus μ, as in the authors' Qwen3 script."""
    require_tool_call: bool = False
    """Whether to store an episode only if it calls a tool. Rollouts that are not episodes are unaffected."""
    keep_share: float = Field(1.0, gt=0, le=1)
    """The fraction of sampled groups to train on, choosing those whose rewards vary most. The authors use 0.75."""
    mask_repeats: int | None = Field(None, ge=2)
    """Masks a rollout that contains the same `repeat_length` tokens this many times. The authors use 10."""
    repeat_length: int = Field(20, ge=1)
    """The length of the token sequences that `mask_repeats` counts."""
    mask_unanswered: bool = False
    """Whether to mask a wrong rollout whose last turn marks no final answer, such as with `\\boxed{}`."""
    mask_unreadable: bool = False
    """Whether to mask a rollout in which the policy wrote invalid UTF-8."""

    _batch: int = PrivateAttr()
    _good: GoodRows = PrivateAttr()
    _dropped: set[int] = PrivateAttr()
    """The prompts that `keep_share` has taken out of the current batch."""

    def setup(self, run: Run) -> Needs:
        self.load_state_dict({"batch": 1, "buffer": {}, "history": []})
        needed = 1.5 * self._size(run)
        kept_groups = kept_count(run.batch_prompts, self.keep_share)
        most_stored = (self.max_age + 2) * kept_groups * (run.args.num_generations - 1)
        if 0 < most_stored <= needed:  # the core refuses groups of one rollout
            raise UsageError(
                f"the buffer can never hold over {needed:g} good rollouts. Lower replay_size, or raise max_age."
            )
        run.warn_if_shorter(
            self.warmup_batches, "batches", "Replayed rollouts never reach their full weight. Lower warmup_batches."
        )
        if self.tool_bonus == "cosine":
            run.warn_if_shorter(
                self.tool_bonus_batches, "batches", "The bonus for tools never fades out. Lower tool_bonus_batches."
            )
        run.explain_idle(f"the buffer never held over {needed:g} rollouts that beat the median; lower replay_size")
        has_bonus = self.tool_bonus != "none"
        traits = ["acts on first attempts", "compares rows"]
        if self.keep_share < 1:
            traits.append("drops flat groups")
        return Needs(
            indexed_data=True,
            verdicts=has_bonus and self.full_bonus_if_correct,
            further_steps=self.separate_steps,
            total_reward=has_bonus,
            unused_hooks=() if has_bonus else ("shape_rewards",),
            traits=tuple(traits),
            cost="occasional training on stored rollouts",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        groups = self._without_bad_rows(self._most_varied(groups, run), run)
        replayed = self._burst(run)
        if not self.separate_steps:
            return groups + replayed
        args = run.args
        rows_of_a_step = args.generation_batch_size * args.gradient_accumulation_steps / args.steps_per_generation
        steps = math.ceil(len(replayed) / rows_of_a_step)
        for step in range(steps):
            run.further_step(replayed[step::steps], when="after")
        return groups

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        rows = [row for group in groups for row in group.rollouts if row.awaits_advantage]
        run.count("rows_with_bonus", sum(self._bonus(row) > 0 for row in rows))
        return [self._with_bonus(group) for group in groups]

    def end_step(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        drawn = [self._with_bonus(group) for group in drawn]
        self._good.forget_oldest(self.max_age, self.baseline_size)
        self._good.record_baseline([group for group in drawn if group.prompt_id not in self._dropped])
        good = [(group.prompt_id, row) for group in trained for row in group.fresh if self._is_good(row)]
        self._good.store(self._batch, good, drawn, run)
        self._good.buffer.report(run)
        self._dropped = set()
        self._batch += 1

    def state_dict(self) -> dict[str, Any]:
        return {"batch": self._batch, "buffer": dict(self._good.buffer), "history": self._good.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batch, self._dropped = state["batch"], set()
        self._good = GoodRows(self.max_buffer_tokens, state["buffer"], state["history"])

    def _size(self, run: Run) -> int:
        """Return N, the maximum number of rollouts in one replay."""
        return self.replay_size or int(run.args.generation_batch_size)

    def _is_good(self, row: Rollout) -> bool:
        """Whether a newly sampled rollout should be stored."""
        lacks_a_call = self.require_tool_call and row.episode is not None and not calling_turns(row)
        return row.mean_advantage > 0 and any(row.mask) and not lacks_a_call

    def _burst(self, run: Run) -> list[Group]:
        """If enough stored rollouts qualify, empty the buffer and return a sample of them, each in its own group."""
        survivors = self._good.recalibrated(self.decay, standardise=run.args.scale_rewards != "none")
        if len(survivors) <= 1.5 * self._size(run):
            return []
        self._good.forget_rows()
        weight = replay_weight(self._batch, self.warmup_batches, self.coefficient)
        chosen = sorted(run.rng.choice(len(survivors), draw_size(len(survivors), self._size(run)), replace=False))
        rows = [survivors[i].replace(origin=run.name, weight=weight, kl_weight=0.0, objective=None) for i in chosen]
        run.count("rows_added", len(rows))
        run.log("weight", weight)
        return [run.group(row.meta["prompt_id"], [row]) for row in rows]

    def _bonus(self, row: Rollout) -> float:
        """Return the bonus that the rollout's tool calls earn in the current batch."""
        if self.tool_bonus == "none":
            return 0.0
        weight = 1.0 if self.tool_bonus == "constant" else bonus_weight(self._batch, self.tool_bonus_batches)
        turns = calling_turns(row)
        if turns and row.correct and self.full_bonus_if_correct:
            return weight
        return weight * call_bonus(turns)

    def _with_bonus(self, group: Group) -> Group:
        """Add the bonus to the group's rewards. A replayed rollout already includes its bonus."""
        rows = list(group.rollouts)
        for i, row in enumerate(rows):
            if row.awaits_advantage and (bonus := self._bonus(row)):
                rows[i] = row.replace(reward=(row.reward or 0.0) + bonus)
        return group.with_rollouts(rows)

    def _most_varied(self, groups: list[Group], run: Run) -> list[Group]:
        """Drop the sampled groups whose rewards, including the bonus, vary least. Earlier groups win ties."""
        if self.keep_share == 1:
            return groups
        dropped = least_varied([self._with_bonus(group) for group in groups if group.drawn], self.keep_share)
        self._dropped |= {group.prompt_id for group in dropped}
        run.count("groups_dropped", len(dropped))
        # A sibling group from another plugin shares its group's dataset row, and is dropped with it.
        return [group for group in groups if not any(group.row is other.row for other in dropped)]

    def _without_bad_rows(self, groups: list[Group], run: Run) -> list[Group]:
        """Fully mask each sampled rollout that a filter rejects. Its reward still counts in the baseline."""
        if not (self.mask_repeats or self.mask_unanswered or self.mask_unreadable):
            return groups
        for i, group in enumerate(groups):
            bad = [row for row in group.fresh if self._is_bad(row, run)]
            run.count("rows_masked", len(bad))
            groups[i] = group.replacing(bad, [row.replace(mask=(False,) * len(row.mask)) for row in bad])
        wrong = [row for group in groups for row in group.fresh if not row.correct]
        if self.mask_unanswered and len(wrong) >= run.args.num_generations and not any(any(r.mask) for r in wrong):
            run.warn(
                "every wrong rollout of a batch was masked, so none is trained on. If your task's answers are not "
                "marked with \\boxed{}, #### or <answer>, set `mask_unanswered: false`."
            )
        return groups

    def _is_bad(self, row: Rollout, run: Run) -> bool:
        if self.mask_repeats and most_repeats(row.own(row.completion_ids), self.repeat_length) >= self.mask_repeats:
            return True
        if self.mask_unanswered and is_unanswered(row, run):
            return True
        return self.mask_unreadable and is_unreadable(row, run)
