"""SPEAR: a bonus for tool calls fades out, while bursts of good rollouts of any prompt fade in."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import Any, Literal

from pydantic import Field, PrivateAttr

from trl_ext import Buffer, BufferSize, Group, Needs, Plugin, Rollout, Run, UsageError


def replay_weight(step: int, warmup: int, final: float) -> float:
    """w(t) = λ · (1 − cos(π · t / T_warm)) / 2 up to T_warm, and then λ."""
    if warmup == 0:
        return final
    return final * (1 - math.cos(math.pi * min(step / warmup, 1))) / 2


def bonus_weight(step: int, end: int) -> float:
    """μ(t) = (1 + cos(π · t / T_tool)) / 2 up to T_tool, and then 0."""
    return (1 + math.cos(math.pi * min(step / end, 1))) / 2


def call_bonus(turns: int) -> float:
    """A tenth for each turn that calls a tool, and 1 at most."""
    return min(0.1 * turns, 1.0)


def calling_turns(row: Rollout) -> int:
    """The turns that call a tool. A `rollout_func` names no calls, so there they are the turns that got a result."""
    named = sum(bool(message.get("tool_calls")) for message in row.messages)
    answered = sum(turn.end < len(row.completion_ids) for turn in row.turns)
    return max(named, answered)


def most_repeats(ids: Sequence[int], length: int) -> int:
    """How often the commonest run of `length` tokens occurs. Runs may overlap."""
    runs = Counter(tuple(ids[start : start + length]) for start in range(len(ids) - length + 1))
    return max(runs.values(), default=0)


def draw_size(survivors: int, most: int) -> int:
    """The largest power of two that there are rows for, and `most` at most."""
    return min(most, 1 << (survivors.bit_length() - 1))


def replay_scale(spreads: Sequence[float], span: float) -> float:
    """The divisor of replayed advantages: the groups' median standard deviation, unless that is next to nothing.

    Most groups may be flat, or differ only by a small length penalty. A success divided by that would drown the batch.
    """
    typical = median(spreads)
    return typical if typical >= span / 10 else span


class Spear(Plugin):
    """Stores rollouts that beat their group, and imitates those that still beat the recent median."""

    paper = "SPEAR, arXiv 2509.22601"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "Replayed rows join the same optimiser step, and share its normaliser. The authors take separate steps.",
        "The bonus for tool calls, the store's need of one, and the filters are off by default. The recipe sets them.",
        "If the groups' median standard deviation is under a tenth of the rewards' range, the range takes its place.",
        "Rows that give no answer or cannot be read are not masked. The authors' filters take those out too.",
    )

    replay_size: int | None = Field(None, ge=1)
    """N: the most rows of one replay, which starts once over 1.5 N qualify. By default a generation batch's rows."""
    baseline_size: int = Field(10_240, ge=1)
    """The group means that the median is taken over."""
    max_age: int = Field(5, ge=0)
    """τ: rows expire when they are this many batches older than the newest in store."""
    decay: float | None = Field(None, gt=0, le=1)
    """If set, a replayed advantage is the stored one times this, in place of the reward less the median."""
    coefficient: float = Field(1.0, gt=0)
    """λ: the final weight of the replayed rows."""
    warmup_batches: int = Field(300, ge=0)
    """The weight rises from 0 on a cosine, over this many generation batches."""
    max_buffer_tokens: BufferSize = 20_000_000
    tool_bonus: Literal["none", "cosine", "constant"] = "none"
    """Add μ · min(1, 0.1 · the turns that call a tool) to each reward. μ falls from 1 to 0 on a cosine, or stays 1."""
    tool_bonus_batches: int = Field(200, ge=1)
    """T_tool: the generation batch at which the cosine reaches 0."""
    full_bonus_if_correct: bool = False
    """A correct row gets all of μ for any call, as in the authors' Qwen3 script."""
    require_tool_call: bool = False
    """Store an episode only if it calls a tool. Rows that are no episodes are stored regardless."""
    keep_share: float = Field(1.0, gt=0, le=1)
    """The share of the drawn groups to train on: those whose rewards vary most. The authors' is 0.75."""
    mask_repeats: int | None = Field(None, ge=2)
    """A row is not trained on if the policy wrote one run of tokens this often in it. The authors' is 10."""
    repeat_length: int = Field(20, ge=1)
    """The tokens of such a run."""

    _batch: int = PrivateAttr()
    _buffer: Buffer = PrivateAttr()
    """The good rows, by the batch that they came from."""
    _history: list[list[tuple[float, float]]] = PrivateAttr()
    """For each recent batch, the mean and the standard deviation of each group's rewards."""
    _dropped: set[int] = PrivateAttr()
    """The prompts that `keep_share` has taken out of the current batch."""

    def setup(self, run: Run) -> Needs:
        self.load_state_dict({"batch": 1, "buffer": {}, "history": []})
        needed = 1.5 * self._size(run)
        most_stored = (self.max_age + 2) * self._kept(run.batch_prompts) * (run.args.num_generations - 1)
        if most_stored <= needed:
            raise UsageError(
                f"the store can never hold over {needed:g} good rows. Lower replay_size, or raise max_age."
            )
        batches = (run.epochs or 0) * (run.dataset_size // run.batch_prompts)
        if batches and replay_weight(round(batches), self.warmup_batches, 1.0) < 0.1:
            run.warn(
                f"this run ends after {batches:.0f} of its {self.warmup_batches} warmup_batches, so replayed rows "
                "never reach a tenth of their weight. Lower warmup_batches."
            )
        run.explain_idle(f"the store never held over {needed:g} rows that beat the median; lower replay_size")
        has_bonus = self.tool_bonus != "none"
        traits = ["acts on first attempts"]
        if self.keep_share < 1:
            traits.append("drops flat groups")
        return Needs(
            indexed_data=True,
            verdicts=has_bonus and self.full_bonus_if_correct,
            total_reward=has_bonus,
            unused_hooks=() if has_bonus else ("shape_rewards",),
            traits=tuple(traits),
            cost="training on a burst of stored rows",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        groups = [self._without_repetitive_rows(group, run) for group in self._most_varied(groups, run)]
        survivors = self._recalibrated(run) if self._history else []
        if len(survivors) <= 1.5 * self._size(run):
            return groups
        self._buffer = Buffer(self.max_buffer_tokens)
        weight = replay_weight(self._batch, self.warmup_batches, self.coefficient)
        chosen = sorted(run.rng.choice(len(survivors), draw_size(len(survivors), self._size(run)), replace=False))
        rows = [survivors[i].replace(origin=run.name, weight=weight, kl_weight=0.0, objective=None) for i in chosen]
        run.count("rows_added", len(rows))
        run.log("weight", weight)
        return groups + [run.group(row.meta["prompt_id"], [row]) for row in rows]

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        rows = [row for group in groups for row in group.rollouts if row.awaits_advantage]
        run.count("rows_with_bonus", sum(self._bonus(row) > 0 for row in rows))
        return [self._with_bonus(group) for group in groups]

    def end_step(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        drawn = [self._with_bonus(group) for group in drawn]
        self._forget_the_oldest()
        self._record_baseline([group for group in drawn if group.prompt_id not in self._dropped])
        self._store_good_rows(drawn, trained, run)
        self._buffer.report(run)
        self._dropped = set()
        self._batch += 1

    def state_dict(self) -> dict[str, Any]:
        return {"batch": self._batch, "buffer": dict(self._buffer), "history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batch, self._history = state["batch"], state["history"]
        self._buffer = Buffer(self.max_buffer_tokens, state=state["buffer"])
        self._dropped = set()

    def _size(self, run: Run) -> int:
        """N: the most rows of one replay."""
        return self.replay_size or int(run.args.generation_batch_size)

    def _kept(self, groups: int) -> int:
        """⌊keep_share · groups⌋, and one at least."""
        return max(math.floor(self.keep_share * groups + 1e-9), 1)

    def _bonus(self, row: Rollout) -> float:
        """What the row's tool calls earn in the current batch."""
        if self.tool_bonus == "none":
            return 0.0
        weight = 1.0 if self.tool_bonus == "constant" else bonus_weight(self._batch, self.tool_bonus_batches)
        turns = calling_turns(row)
        if turns and row.correct and self.full_bonus_if_correct:
            return weight
        return weight * call_bonus(turns)

    def _with_bonus(self, group: Group) -> Group:
        """The group with the bonus in its rewards. A row that is replayed from the store has had its own."""
        rows = list(group.rollouts)
        for i, row in enumerate(rows):
            if row.awaits_advantage and (bonus := self._bonus(row)):
                rows[i] = row.replace(reward=(row.reward or 0.0) + bonus)
        return group.with_rollouts(rows)

    def _most_varied(self, groups: list[Group], run: Run) -> list[Group]:
        """The groups, less the drawn ones whose rewards vary least, bonus included. Ties keep the earlier."""
        if self.keep_share == 1:
            return groups

        def spread(group: Group) -> float:
            rewards = self._with_bonus(group).total_rewards
            return round(stdev(rewards), 9) if len(rewards) > 1 else 0.0

        ranked = sorted((group for group in groups if group.drawn), key=spread, reverse=True)
        dropped = ranked[self._kept(len(ranked)) :]
        self._dropped |= {group.prompt_id for group in dropped}
        run.count("groups_dropped", len(dropped))
        # A sibling, which another plugin has added, shares the dataset row of its group and goes with it.
        return [group for group in groups if not any(group.row is other.row for other in dropped)]

    def _without_repetitive_rows(self, group: Group, run: Run) -> Group:
        """The group with an empty mask on each fresh row that repeats itself. Its reward stays in the baseline."""
        if self.mask_repeats is None:
            return group
        repetitive = []
        for row in group.fresh:
            if most_repeats(row.own(row.completion_ids), self.repeat_length) >= self.mask_repeats:
                repetitive.append(row)
        run.count("rows_masked", len(repetitive))
        return group.replacing(repetitive, [row.replace(mask=(False,) * len(row.mask)) for row in repetitive])

    def _forget_the_oldest(self) -> None:
        newest = max(self._buffer, default=0)
        for batch in list(self._buffer):
            if newest - batch > self.max_age:
                self._buffer.remove(batch)
        while sum(len(moments) for moments in self._history) > self.baseline_size:
            del self._history[0]

    def _record_baseline(self, drawn: list[Group]) -> None:
        rewards = [group.total_rewards for group in drawn]
        moments = [(fmean(values), stdev(values)) for values in rewards if len(values) > 1]
        if moments:
            self._history.append(moments)

    def _store_good_rows(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        """Store the fresh rows that beat their group, with their log-probs."""
        prompt_ids, good = [], []
        for group in trained:
            for row in group.fresh:
                lacks_a_call = self.require_tool_call and row.episode is not None and not calling_turns(row)
                if row.mean_advantage > 0 and any(row.mask) and not lacks_a_call:
                    prompt_ids.append(group.prompt_id)
                    good.append(row)
        # The median is of the rewards as drawn, and other plugins may have reshaped them since.
        as_drawn = {row.id: row.reward for group in drawn for row in group.rollouts}
        stored = []
        for prompt_id, row in zip(prompt_ids, run.stamped(good), strict=True):
            stored.append(row.replace(reward=as_drawn.get(row.id), meta={"prompt_id": prompt_id}))
        self._buffer.add(self._batch, stored)

    def _recalibrated(self, run: Run) -> list[Rollout]:
        """The stored rows with Ã = r − b as their advantage, where b is the median group mean and Ã > 0."""
        stored = [row for rows in self._buffer.values() for row in rows]
        if self.decay is not None:
            return [row.scaled(self.decay) for row in stored]
        means = [mean for batch in self._history for mean, _ in batch]
        spreads = [spread for batch in self._history for _, spread in batch]
        baseline = median(means)
        gains = [(row, row.reward - baseline) for row in stored if row.reward is not None and row.reward > baseline]
        if not gains:
            return []
        span = baseline + max(gain for _, gain in gains) - min(means)
        scale = 1.0 if run.args.scale_rewards == "none" else replay_scale(spreads, span)
        return [row.replace(advantage=gain / (scale + 1e-6)) for row, gain in gains]
