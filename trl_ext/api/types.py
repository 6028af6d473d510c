"""The records that hooks receive and return. In tensor shapes, B counts rollouts and T counts completion tokens."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from trl_ext.api.episodes import Episode, ImageKey, Turn, find_spans
from trl_ext.errors import UsageError
from trl_ext.utils.images import as_content_parts, prompt_with_images
from trl_ext.utils.packed import (
    NO_VALUES,
    NamedValues,
    PackedValues,
    all_true_flags,
    as_array,
    get_packed_field,
    intern_ids,
    pack_fields,
    pack_flags,
    pack_floats,
)

if TYPE_CHECKING:
    from torch import Tensor

Prompt = str | list[dict[str, Any]]
"""A prompt: either plain text or a list of chat messages."""

Advantage = float | tuple[float, ...]
"""One number for a whole rollout, or one number per token."""

T = TypeVar("T")
_ID_FIELDS = ("prompt_ids", "completion_ids")
_PACKED_FIELDS = {"mask": pack_flags, "behaviour_logps": pack_floats, "advantage": pack_floats}
"""The fields of `Rollout` that are stored as compact arrays, each with the function that packs it."""
_MIN_TEMPERATURE = 0.01
"""vLLM raises any lower temperature, other than 0, to this value."""


@dataclass(frozen=True, slots=True)
class Rollout:
    """One completion, with its prompt, rewards and advantage. It is immutable: use `replace` to change it.

    Per-token fields have one entry per completion token. In a multi-turn episode, the completion holds all the turns
    and the tool results between them.
    """

    prompt_ids: tuple[int, ...]
    """The prompt that the rollout is trained under. It may differ from the prompt that it was sampled from."""
    completion_ids: tuple[int, ...]
    text: str = ""
    """The completion, decoded without special tokens."""
    _: KW_ONLY
    finished: bool = True
    """False if the completion was cut off at the length limit."""
    mask: tuple[bool, ...] = ()
    """Which tokens are included in the loss and in its denominator. By default, all of them.

    Tool results are always excluded, whatever you set here.
    """
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    """Each reward function's score, by name. It is empty until the rollout is scored."""
    reward: float | None = None
    """The weighted sum of `rewards`. None if no reward function could score the rollout."""
    correct: bool | None = None
    """Whether the score of `correctness_reward` reached `correct_threshold`. None if there is no such score."""
    origin: str = "policy"
    """The name of the plugin that added the rollout, or "policy" if it was sampled normally for this batch."""
    step: int = 0
    """The optimiser step at which the completion was produced."""
    behaviour_logps: tuple[float, ...] | None = None
    """The log-probs in the denominator of the importance ratio.

    None means the log-probs of the policy as it is when training on the batch begins. trl-ext fills them in if an
    earlier policy sampled the rollout, as with `generate_ahead`.
    """
    advantage: float | tuple[float, ...] | None = None
    """One number, or one number per token. It is filled in before `shape_advantages` is called.

    If `edit_groups` has already set it, the rollout is not scored and does not affect any baseline.
    """
    weight: float = 1.0
    """A factor on this rollout's policy loss. It acts like a token weight on every token."""
    kl_weight: float = 1.0
    """A factor on this rollout's KL penalty."""
    objective: str | None = None
    """The name of the plugin whose `objective` hook computes this rollout's loss. None means TRL's loss."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """Free-form notes for plugins. String values are shown in the HTML report."""
    id: int | None = field(default=None, compare=False)
    """A number, assigned by trl-ext, that distinguishes rollouts with the same tokens. `==` ignores it.

    It survives any edit that keeps the completion. It is None if you built the rollout or changed its completion.
    """
    episode: Episode | None = None
    """The record of a multi-turn episode. Read it through `turns`.

    It is None unless the rollout came from tools, an environment, or a `rollout_func` that returns `env_mask`.
    """
    images: tuple[ImageKey, ...] = ()
    """References to the prompt's images. To move a completion to another prompt and its images, use `under`."""
    values: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Named per-token values. A token hook reads them with `Tokens.values`."""
    context_ids: tuple[int, ...] | None = None
    """A different prompt for the auxiliary model of `Needs.comparison`, such as one with a hint for a teacher.

    It must contain the same images as `prompt_ids`. None means that the model sees `prompt_ids`.
    """

    def __post_init__(self) -> None:
        for name in _ID_FIELDS:
            if type(getattr(self, name)) is not tuple:
                object.__setattr__(self, name, intern_ids(getattr(self, name)))
        token_count = len(self.completion_ids)
        if not len(get_packed_field(self, "mask")):
            object.__setattr__(self, "mask", all_true_flags(token_count))
        for name in _PACKED_FIELDS:
            value = get_packed_field(self, name)
            if type(value) is PackedValues and len(value) != token_count:
                raise ValueError(f"{name} has {len(value)} entries for {token_count} tokens")
        self._pack_values()
        if self.context_ids is not None and type(self.context_ids) is not tuple:
            object.__setattr__(self, "context_ids", intern_ids(self.context_ids))
        if self.episode is not None and self.length < token_count:
            policy_mask = as_array(self.episode.policy_mask(token_count), np.bool_)
            if get_packed_field(self, "mask").array[~policy_mask].any():
                object.__setattr__(self, "mask", get_packed_field(self, "mask").array & policy_mask)

    def _pack_values(self) -> None:
        """Store `values` compactly, and check that each has one entry per token."""
        values = self.values
        if not isinstance(values, NamedValues):
            values = NamedValues(values) if values else NO_VALUES
            object.__setattr__(self, "values", values)
        for name, per_token in values.packed.items():
            if len(per_token) != len(self.completion_ids):
                raise ValueError(f"values[{name!r}] has {len(per_token)} entries for {len(self.completion_ids)} tokens")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the token ids as arrays, so that they are interned again on the rank that receives them."""
        return _rebuild_rollout, (
            type(self),
            self._fields() | {name: as_array(getattr(self, name), np.int64) for name in _ID_FIELDS},
        )

    def __deepcopy__(self, memo: object) -> Rollout:
        """Return the rollout itself. It is immutable, so copying a replay buffer need not copy its tokens."""
        return self

    def _fields(self) -> dict[str, Any]:
        """Return the constructor's arguments, without unpacking the per-token fields."""
        return {field.name: get_packed_field(self, field.name) for field in dataclasses.fields(self) if field.init}

    @property
    def turns(self) -> tuple[Turn, ...]:
        """The turns that the policy wrote, regardless of `mask`. A rollout that is not an episode has one turn."""
        episode = self.episode or Episode(spans=((0, len(self.completion_ids)),))
        return episode.turns(self.prompt_ids, self.completion_ids, self.reward or 0.0)

    @property
    def messages(self) -> tuple[Mapping[str, Any], ...]:
        """The completion as the reward functions saw it: the policy's messages, with tool calls and tool results."""
        if self.episode is not None and self.episode.messages is not None:
            return self.episode.messages
        return ({"role": "assistant", "content": self.text},)

    @property
    def length(self) -> int:
        """The number of tokens that the policy wrote, excluding tool results."""
        if self.episode is None:
            return len(self.completion_ids)
        return sum(end - start for start, end in self.episode.spans)

    def own(self, per_token: Sequence[T]) -> list[T]:
        """Given one value per completion token, return the values of the tokens that the policy wrote."""
        if self.episode is None:
            return list(per_token)
        return list(compress(per_token, self.episode.policy_mask(len(self.completion_ids))))

    def per_token(self, per_turn: Sequence[float]) -> tuple[float, ...]:
        """Expand one value per turn to one value per token, with 0 on tool results. Use it for `advantage`."""
        turns, values = self.turns, [0.0] * len(self.completion_ids)
        if len(per_turn) != len(turns):
            raise ValueError(f"there are {len(per_turn)} values for {len(turns)} turns")
        for turn, value in zip(turns, per_turn, strict=True):
            values[turn.start : turn.end] = [float(value)] * (turn.end - turn.start)
        return tuple(values)

    @property
    def fresh(self) -> bool:
        """Whether the policy sampled it normally for this batch. `edit_groups` may replace only such rollouts."""
        return self.origin == "policy"

    @property
    def awaits_advantage(self) -> bool:
        """Whether it has a reward but no advantage yet. Only such rollouts contribute to their group's baseline."""
        return self.reward is not None and self.advantage is None

    @property
    def has_advantage(self) -> bool:
        """Whether any token that the policy wrote has a non-zero advantage."""
        advantage = get_packed_field(self, "advantage")
        return bool(policy_token_values(self, advantage).any() if type(advantage) is PackedValues else advantage)

    @property
    def mean_advantage(self) -> float:
        """The mean advantage over the tokens that the policy wrote, or 0 if there is no advantage yet."""
        advantage = get_packed_field(self, "advantage")
        if type(advantage) is PackedValues:
            return float(policy_token_values(self, advantage).sum()) / max(self.length, 1)
        return advantage or 0.0

    def replace(self, **changes: Any) -> Rollout:
        """Return a copy with the given fields changed.

        Changing `prompt_ids` or `completion_ids` clears the rewards, `correct`, `behaviour_logps`, `advantage`,
        `values` and `context_ids`, unless you pass those too. Changing `completion_ids` also resets `mask` and `id`,
        and requires the new `text`.
        """
        changed = {name for name in _ID_FIELDS if name in changes and tuple(changes[name]) != getattr(self, name)}
        if "mask" in changes and not len(changes["mask"]) and "completion_ids" not in changed and self.completion_ids:
            raise ValueError(
                f"mask has 0 entries for {len(self.completion_ids)} tokens; to train on none, set every entry to False"
            )
        cleared: dict[str, Any] = {}
        if changed:
            cleared = {"rewards": {}, "values": {}}
            cleared |= dict.fromkeys(("reward", "correct", "behaviour_logps", "advantage", "context_ids"))
        if "completion_ids" in changed:
            if "text" not in changes:
                raise ValueError("new completion_ids need their `text` too")
            cleared |= {"mask": (), "id": None, "episode": self._episode_for(tuple(changes["completion_ids"]))}
        return type(self)(**(self._fields() | cleared | changes))

    def _episode_for(self, new_ids: tuple[int, ...]) -> Episode | None:
        """Return the episode for a changed completion, or None if no tool results remain.

        Tool results remain tool results up to the first token that differs. The rest counts as written by the policy.
        """
        if self.episode is None:
            return None
        policy_mask = [True] * len(new_ids)
        for i, (old, new, is_policy_token) in enumerate(
            zip(self.completion_ids, new_ids, self.episode.policy_mask(len(self.completion_ids)), strict=False)
        ):
            if old != new:
                break
            policy_mask[i] = is_policy_token
        return None if all(policy_mask) else Episode(spans=find_spans(policy_mask))

    def under(self, other: Rollout) -> Rollout:
        """Return this completion, with its rewards, as an answer to the prompt of `other`.

        An episode that `Run.sample` sampled from a different prompt gets its own group's prompt instead, with the
        first observation that the episode really received.
        """
        prompt_ids, images = other.prompt_ids, other.images
        if self.episode is not None and self.episode.unguided_prompt_ids is not None:
            prompt_ids, images = self.episode.unguided_prompt_ids, self.images
        if self.episode is not None and self.episode.prompts is not None and prompt_ids != self.prompt_ids:
            raise UsageError(
                "An episode with turn_prompt_ids cannot be moved under another prompt, since only the rollout_func "
                "can build each turn's prompt. Remove the plugin, or keep the episode in one sequence."
            )
        scores = {"rewards": self.rewards, "reward": self.reward, "correct": self.correct}
        return self.replace(prompt_ids=prompt_ids, images=images, **scores)

    def scaled(self, factor: float) -> Rollout:
        """Return a copy whose advantage, whether one number or per token, is multiplied by `factor`."""
        advantage = get_packed_field(self, "advantage")
        if advantage is None:
            raise ValueError("the rollout has no advantage yet; scale it in shape_advantages")
        if type(advantage) is PackedValues:
            return self.replace(advantage=advantage.array.astype(np.float64) * float(factor))
        return self.replace(advantage=advantage * factor)


pack_fields(Rollout, **_PACKED_FIELDS)


def _rebuild_rollout(kind: type[Rollout], fields: dict[str, Any]) -> Rollout:
    """Unpickle a rollout."""
    return kind(**fields)


@dataclass(frozen=True, slots=True)
class Group:
    """Rollouts of one prompt that share a baseline. Groups may have any size, and several may have the same prompt."""

    prompt_id: int
    """The prompt's index in the training set. For a streamed dataset, it is only a running count."""
    row: Mapping[str, Any]
    """The dataset row. Its columns are passed to the reward functions."""
    rollouts: tuple[Rollout, ...]
    drawn: tuple[Rollout, ...] = ()
    """The rollouts as the policy sampled them, before any edit. It is empty if a plugin created the group."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "rollouts", tuple(self.rollouts))

    @property
    def prompt(self) -> Prompt:
        """The dataset row's prompt, including its images. It excludes any text that an environment's `reset` adds."""
        return prompt_with_images(self.row)

    @property
    def flat(self) -> bool:
        """Whether this is a zero-variance group: all its total rewards are equal, apart from rounding error."""
        totals = self.total_rewards
        return not totals or same_reward(min(totals), max(totals))

    @property
    def total_rewards(self) -> list[float]:
        """The `reward` of each rollout, skipping those where it is None."""
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]

    @property
    def verdicts(self) -> list[bool]:
        """The `correct` of each rollout, skipping those where it is None."""
        return [rollout.correct for rollout in self.rollouts if rollout.correct is not None]

    @property
    def fresh(self) -> tuple[Rollout, ...]:
        """The rollouts that the policy sampled normally for this batch, and that no plugin has replaced."""
        return tuple(rollout for rollout in self.rollouts if rollout.fresh)

    def texts(self, column: str) -> list[str]:
        """Return the non-empty texts in a column of the dataset row.

        The cell may hold one text, a list of texts, or such a list as JSON. For a chat, the last message is used.
        """
        items = [_last_message_text(item) if is_chat(item) else item for item in parse_cell(self.row.get(column))]
        return [str(item) for item in items if item is not None and item == item and str(item).strip()]

    def with_rollouts(self, rollouts: Sequence[Rollout]) -> Group:
        """Return a copy of this group with different rollouts. It keeps `drawn`."""
        return Group(self.prompt_id, self.row, tuple(rollouts), self.drawn)

    def sibling(self, rollouts: Sequence[Rollout]) -> Group:
        """Return a new group for the same prompt. It has its own baseline, and its `drawn` is empty."""
        return Group(self.prompt_id, self.row, tuple(rollouts))

    def replacing(self, old: Sequence[Rollout], new: Sequence[Rollout]) -> Group:
        """Return a copy in which each rollout of `old` is replaced with the corresponding rollout of `new`.

        `old` must come from this group's `fresh`. If one list is longer, its extra entries are ignored. A placeholder
        for a skipped request (see `Run.generate`) replaces nothing.
        """
        swaps = {id(before): after for before, after in zip(old, new, strict=False)}
        if not swaps.keys() <= set(map(id, self.fresh)):
            raise ValueError("only a group's own fresh rollouts can be replaced")
        swaps = {key: rollout for key, rollout in swaps.items() if not was_skipped(rollout)}
        return self.with_rollouts([swaps.pop(id(rollout), rollout) for rollout in self.rollouts])


@dataclass(frozen=True, slots=True)
class Request:
    """A description of one completion to sample."""

    prompt: Prompt
    prefix: tuple[int, ...] = ()
    """Token ids that the completion must start with."""
    max_tokens: int | None = None
    """The most tokens to sample. The default is `max_completion_length` minus the length of `prefix`."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """Becomes the `meta` of the resulting rollout."""
    temperature: float | None = None
    """The sampling temperature: 0 for greedy decoding, or at least 0.01. The default is the run's temperature.

    Training still computes log-probs at the run's temperature, and nothing corrects for the difference, not even the
    vLLM importance correction. To correct for it, set `behaviour_logps` from `Run.logprobs` at this temperature.
    """

    def __post_init__(self) -> None:
        if isinstance(self.prefix, str):
            raise TypeError("a prefix must be token ids, such as the completion_ids from run.rollout_from_text")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {self.max_tokens}")
        if self.temperature and not _MIN_TEMPERATURE <= self.temperature < math.inf:
            raise ValueError(f"a temperature must be 0, or finite and at least 0.01, not {self.temperature}")
        object.__setattr__(self, "prefix", tuple(map(int, self.prefix)))


@dataclass(frozen=True, slots=True)
class LogProbs:
    """A model's per-token outputs for one completion, at the sampling temperature. They are 0 on tool results."""

    logps: tuple[float, ...]
    """The log-prob of each completion token."""
    entropy: tuple[float, ...]
    """The entropy over the whole vocabulary, in nats. It is empty for an auxiliary model."""

    def __reduce__(self) -> tuple[Any, ...]:
        return LogProbs, (get_packed_field(self, "logps"), get_packed_field(self, "entropy"))


pack_fields(LogProbs, logps=pack_floats, entropy=pack_floats)


@dataclass(frozen=True, slots=True)
class Surrogate:
    """A loss of PPO's form, −min(ρA, clip(ρ, lower, upper) · A), which `objective` may return.

    trl-ext computes and reduces it in one kernel. With the default bounds, nothing is clipped.
    """

    log_ratio: Tensor
    """`(B, T)`: log ρ, the log of the importance ratio, with gradient."""
    advantages: Tensor
    """`(B, T)` or `(B, 1)`: A."""
    lower: float = 0.0
    upper: float = math.inf

    @classmethod
    def saturating(cls, logps: Tensor, advantages: Tensor, gamma: float) -> Surrogate:
        """Return the unclipped loss −A · p / (p + γ), where p is the token's probability under the policy.

        It is meant for off-policy tokens, such as an expert's. Its gradient is largest at p = γ.
        """
        return cls(-(math.log(gamma) - logps).logaddexp(logps.new_zeros(())), advantages)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """Rollouts as padded tensors on the training device. Tensors have shape `(B, T)` unless stated otherwise.

    B counts rollouts and T counts completion tokens. Values outside `mask` are finite but meaningless.
    """

    logps: Tensor
    """The current policy's log-probs. They have a gradient only in `objective` and `extra_loss`."""
    old_logps: Tensor
    """The log-probs in the denominator of the importance ratio."""
    ref_logps: Tensor | None
    """The reference model's log-probs, if `beta` is above 0 or a plugin sets `Needs.reference`.

    They are always None in `Run.tokens`, in `token_values`, and in `token_weights` with the "batch" scope.
    """
    entropy: Tensor
    """The current policy's entropy, without gradient."""
    advantages: Tensor
    mask: Tensor
    """Boolean: the tokens that are included in the loss."""
    rollouts: tuple[Rollout, ...]
    """The rollout in each row of the tensors."""
    rows: Tensor
    """`(B,)`: each rollout's index in the generation batch. It does not depend on the number of ranks."""
    groups: Tensor
    """`(B,)`: the index of each rollout's group in the generation batch."""
    sampler_logps: Tensor | None = None
    """The log-probs that vLLM or a `rollout_func` reported, or `old_logps` where none were. Only on a micro-batch."""
    top_logps: Tensor | None = None
    """`(B, T, k)`: the policy's log-probs of the top k tokens, most likely first, with gradient.

    They are normalised over the whole vocabulary. Only a plugin whose `Needs.comparison` is a `TopK` receives them.
    """
    other_top_logps: Tensor | None = None
    """`(B, T, k)`: the auxiliary model's log-probs of the same tokens, without gradient."""
    divergence: Tensor | None = None
    """The divergence, with gradient. Only a plugin whose `Needs.comparison` is a `Divergence` receives it."""
    other_logps: Tensor | None = None
    """The auxiliary model's log-probs of the completion, for a plugin with either kind of `Needs.comparison`."""

    def values(self, name: str, missing: float | Tensor = 0.0) -> Tensor:
        """Return `Rollout.values[name]` as a `(B, T)` tensor.

        It holds `missing` outside `mask`, and for rollouts that have no values of that name.
        """
        from trl_ext.kernels import pad_rows  # imported here, so that listing plugins does not load torch

        rows = [cast(NamedValues, rollout.values).packed.get(name, ()) for rollout in self.rollouts]
        padded = pad_rows(rows, math.nan, width=self.mask.shape[1], device=self.mask.device)
        return padded.where(self.mask & ~padded.isnan(), missing)


# Helpers for the rest of trl-ext. They are not part of the public API.


def same_reward(first: float, second: float) -> bool:
    """Return whether two rewards differ only by rounding error.

    The tolerance is finer than float32's precision, so distinct float32 values count as different unless near 0.
    """
    return math.isclose(first, second, rel_tol=5e-8, abs_tol=1e-12)


def policy_token_values(rollout: Rollout, per_token: PackedValues) -> NDArray[np.float64]:
    """Return the values of the tokens that the policy wrote. It is `Rollout.own` for packed values."""
    values = per_token.array.astype(np.float64)
    return values if rollout.episode is None else values[as_array(rollout.episode.policy_mask(len(values)), np.bool_)]


def with_context(rollout: Rollout, context_ids: Sequence[int] | None) -> Rollout:
    """Return the rollout with `context_ids` as its prompt, for a forward pass. None leaves it unchanged."""
    if context_ids is None or tuple(context_ids) == rollout.prompt_ids:
        return rollout
    if rollout.episode is not None and rollout.episode.prompts is not None:
        raise UsageError(
            "An episode with turn_prompt_ids cannot be run under another prompt, since only the rollout_func can "
            "build each turn's prompt. Remove the plugin, or keep the episode in one sequence."
        )
    return rollout.replace(prompt_ids=tuple(context_ids))


def count_loss_tokens(rollout: Rollout) -> int:
    """Return the number of tokens in the rollout's loss mask."""
    return int(np.count_nonzero(get_packed_field(rollout, "mask").array))


def was_skipped(rollout: Rollout) -> bool:
    """Return whether the rollout is a placeholder for a request that vLLM skipped.

    A placeholder has entries in `rewards`, but no text and no tokens in its mask.
    """
    return bool(rollout.rewards) and not rollout.text and not count_loss_tokens(rollout)


def flatten_groups(groups: Sequence[Group]) -> tuple[list[Rollout], list[int]]:
    """Return all the groups' rollouts as one list, and the index of each rollout's group."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return rollouts, [index for index, group in enumerate(groups) for _ in group.rollouts]


def is_chat(cell: Any) -> bool:
    """Return whether a dataset cell is a non-empty list of chat messages."""
    return isinstance(cell, list) and bool(cell) and all(isinstance(item, Mapping) and "role" in item for item in cell)


def parse_cell(cell: Any) -> list[Any]:
    """Return the texts or chats in a dataset cell. The cell may hold one of them or a list, either of them as JSON."""
    if isinstance(cell, str) and cell.startswith(("[]", '["', "[{", "[[{")):
        with suppress(ValueError):
            parsed = json.loads(cell)
            if is_chat(parsed) or all(map(is_chat, parsed)) or cell[1] == '"':
                cell = parsed
    items = list(cell) if isinstance(cell, list | tuple) else [cell]
    if items and all(isinstance(item, Mapping) for item in items):  # one chat, whose messages may lack a role
        return [[{"role": "assistant", **message} for message in items]]
    return items


def _last_message_text(chat: Sequence[Mapping[str, Any]]) -> str:
    """Return the text of a chat's last message."""
    return "".join(str(part.get("text") or "") for part in as_content_parts(chat[-1].get("content")))
