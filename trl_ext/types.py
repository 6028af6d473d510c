"""What a plugin sees. Shapes are written with B for rows and T for completion positions."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Prompt = str | list[dict[str, Any]]
"""Plain text, or chat messages."""

_PER_TOKEN = ("mask", "behaviour_logps", "advantage")


@lru_cache(maxsize=1024)
def _whole(length: int) -> tuple[bool, ...]:
    return (True,) * length  # shared, so that a stored row pays nothing for it


@dataclass(frozen=True, slots=True)
class Rollout:
    """One completion, as a row to train on. Per-token fields have one entry for each completion token."""

    prompt_ids: tuple[int, ...]
    """The prompt that the row is trained under, which need not be the one that it was sampled under."""
    completion_ids: tuple[int, ...]
    text: str = ""
    """The completion, decoded without special tokens."""
    _: KW_ONLY
    finished: bool = True
    """False if the completion was cut off at the length limit."""
    mask: tuple[bool, ...] = ()
    """The tokens that the loss covers and counts. If it is left empty, it is filled in with all of them."""
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    """Each reward function's score. Empty until the row is scored."""
    reward: float | None = None
    """The weighted total. None if no function could score the row."""
    correct: bool | None = None
    """Whether `correctness_reward` reached `correct_threshold`. None if that function could not score the row."""
    origin: str = "policy"
    """"policy" for the step's own samples, else the name of the plugin that put the row there."""
    step: int = 0
    """The optimiser step at which the completion was made."""
    behaviour_logps: tuple[float, ...] | None = None
    """The denominator of the importance ratio. None means the policy as it is when the batch is generated."""
    advantage: float | tuple[float, ...] | None = None
    """For the row, or for each token. The core fills it in before `shape_advantages`.

    A row that an editor has already given one is neither scored nor part of any baseline.
    """
    weight: float = 1.0
    """Multiplies the policy loss on this row, as a token weight does."""
    kl_weight: float = 1.0
    """Multiplies the KL penalty on this row."""
    objective: str | None = None
    """The plugin whose `objective` hook gives this row's loss. None means TRL's `loss_type`."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """Notes for plugins. Those that are text are shown in the report."""

    def __post_init__(self) -> None:
        if not len(self.mask):
            object.__setattr__(self, "mask", _whole(len(self.completion_ids)))
        for name in ("prompt_ids", "completion_ids", *_PER_TOKEN):
            value = getattr(self, name)
            if hasattr(value, "tolist"):  # tensors and arrays
                value = value.tolist()
            if isinstance(value, Sequence):
                value = tuple(value)
                if name in _PER_TOKEN and len(value) != len(self.completion_ids):
                    raise ValueError(f"{name} has {len(value)} entries for {len(self.completion_ids)} tokens")
            object.__setattr__(self, name, value)

    @property
    def fresh(self) -> bool:
        """Whether the policy sampled this row for this step. Editors replace only such rows."""
        return self.origin == "policy"

    @property
    def awaits_advantage(self) -> bool:
        """Whether it has a reward and no advantage yet. Only such rows share a baseline."""
        return self.reward is not None and self.advantage is None

    @property
    def has_advantage(self) -> bool:
        """Whether any token has an advantage other than zero."""
        return any(self.advantage) if isinstance(self.advantage, tuple) else bool(self.advantage)

    @property
    def mean_advantage(self) -> float:
        """Over the row's tokens; 0 if it has none yet."""
        return sum(self.advantage) / len(self.advantage) if isinstance(self.advantage, tuple) else self.advantage or 0.0

    def replace(self, **changes: Any) -> Rollout:
        """A changed copy. New tokens clear the rewards, log-probs and advantage, unless `changes` sets those too."""
        changed = {
            n for n in ("prompt_ids", "completion_ids") if n in changes and tuple(changes[n]) != getattr(self, n)
        }
        stale: dict[str, Any] = {}
        if changed:
            stale = {"rewards": {}, "reward": None, "correct": None, "behaviour_logps": None, "advantage": None}
        if "completion_ids" in changed:
            if "text" not in changes:
                raise ValueError("new completion_ids need their `text` too")
            stale["mask"] = ()
        return dataclasses.replace(self, **(stale | changes))

    def under(self, other: Rollout) -> Rollout:
        """This completion, with its rewards, as an answer to the prompt of `other`."""
        return self.replace(prompt_ids=other.prompt_ids, rewards=self.rewards, reward=self.reward, correct=self.correct)

    def scaled(self, factor: float) -> Rollout:
        """A copy with its advantage, of either form, multiplied by `factor`."""
        if self.advantage is None:
            raise ValueError("the row has no advantage yet; scale it in shape_advantages")
        if isinstance(self.advantage, tuple):
            return self.replace(advantage=tuple(value * factor for value in self.advantage))
        return self.replace(advantage=self.advantage * factor)


@dataclass(frozen=True, slots=True)
class Group:
    """Rollouts that share a baseline. A group has any size, and two groups may share a prompt."""

    prompt_id: int
    """The row's index in the training set. On a streamed dataset it is only a running count."""
    row: Mapping[str, Any]
    """The dataset row, whose columns reach the reward functions."""
    rollouts: tuple[Rollout, ...]
    drawn: tuple[Rollout, ...] = ()
    """What the policy sampled for this group, before any edit. Empty if a plugin made the group."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "rollouts", tuple(self.rollouts))

    @property
    def prompt(self) -> Prompt:
        prompt: Prompt = self.row["prompt"]
        return prompt

    @property
    def flat(self) -> bool:
        """Whether all the total rewards are equal. A standard deviation would be fooled by rounding."""
        return len(set(self.total_rewards)) <= 1

    @property
    def total_rewards(self) -> list[float]:
        """`reward` of each row that has one."""
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]

    @property
    def verdicts(self) -> list[bool]:
        """`correct` of each row that has one."""
        return [rollout.correct for rollout in self.rollouts if rollout.correct is not None]

    @property
    def fresh(self) -> tuple[Rollout, ...]:
        """The policy's own rows that no editor has replaced yet."""
        return tuple(rollout for rollout in self.rollouts if rollout.fresh)

    def texts(self, column: str) -> list[str]:
        """What a column of the row holds: a text, a list of them (or that as JSON), a chat's last reply, or nothing."""
        cell = self.row.get(column)
        if isinstance(cell, str) and (cell == "[]" or cell.startswith('["')):
            with suppress(ValueError):
                cell = json.loads(cell)
        items = list(cell) if isinstance(cell, list | tuple) else [cell]
        if items and isinstance(items[-1], Mapping):
            items = [items[-1].get("content")]
        return [str(item) for item in items if item is not None and item == item and str(item).strip()]

    def with_rollouts(self, rollouts: Sequence[Rollout]) -> Group:
        """This group, edited."""
        return Group(self.prompt_id, self.row, tuple(rollouts), self.drawn)

    def sibling(self, rollouts: Sequence[Rollout]) -> Group:
        """A new group for the same prompt, with a baseline of its own."""
        return Group(self.prompt_id, self.row, tuple(rollouts))

    def replacing(self, old: Sequence[Rollout], new: Sequence[Rollout]) -> Group:
        """With each of `new` in the place of one of `old`, as far as both go. `old` must be its own fresh rows."""
        swaps = {id(before): after for before, after in zip(old, new, strict=False)}
        if not swaps.keys() <= set(map(id, self.fresh)):
            raise ValueError("only a group's own fresh rows can be replaced")
        return self.with_rollouts([swaps.pop(id(rollout), rollout) for rollout in self.rollouts])


@dataclass(frozen=True, slots=True)
class Request:
    """One completion to sample."""

    prompt: Prompt
    prefix: tuple[int, ...] = ()
    """Token ids that the completion starts with."""
    max_tokens: int | None = None
    """The most tokens to sample. By default, what the prefix leaves of `max_completion_length`."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """Becomes the rollout's."""

    def __post_init__(self) -> None:
        if isinstance(self.prefix, str):
            raise TypeError("a prefix is token ids, such as the completion_ids from run.rollout_from_text")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {self.max_tokens}")
        object.__setattr__(self, "prefix", tuple(map(int, self.prefix)))


@dataclass(frozen=True, slots=True)
class LogProbs:
    """The current policy on one completion, per token, at the sampling temperature."""

    logps: tuple[float, ...]
    entropy: tuple[float, ...]
    """Over the whole vocabulary, in nats."""


@dataclass(frozen=True, slots=True)
class Surrogate:
    """An objective of PPO's form, −min(ρA, clip(ρ, lower, upper) · A), which the core reduces in one kernel."""

    log_ratio: Tensor
    """`(B, T)`: log ρ, with gradient."""
    advantages: Tensor
    lower: float = 0.0
    upper: float = math.inf

    @classmethod
    def saturating(cls, logps: Tensor, advantages: Tensor, gamma: float) -> Surrogate:
        """−A · p / (p + γ), unclipped, for tokens that another writer chose. Its gradient is largest at p = γ."""
        return cls(-(math.log(gamma) - logps).logaddexp(logps.new_zeros(())), advantages)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """Rows as padded `(B, T)` tensors on the training device. Values outside `mask` are finite, and mean nothing."""

    logps: Tensor
    """Under the current policy. They carry a gradient in `objective` only."""
    old_logps: Tensor
    ref_logps: Tensor | None
    """Given if `beta` is above 0 or a plugin has `Needs.reference`, but never by `Run.tokens` or in batch scope."""
    entropy: Tensor
    """Without gradient."""
    advantages: Tensor
    mask: Tensor
    """Boolean: the tokens that the loss covers."""
    rollouts: tuple[Rollout, ...]
    rows: Tensor
    """`(B,)`: each row's index in the generation batch, the same on any number of ranks."""
    groups: Tensor
    """`(B,)`: likewise, the index of each row's group."""
