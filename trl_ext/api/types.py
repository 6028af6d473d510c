"""What a plugin sees. Shapes are written with B for rows and T for completion positions."""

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
"""Plain text, or chat messages."""

Advantage = float | tuple[float, ...]
"""For a row, or for each of its tokens."""

T = TypeVar("T")
_IDS = ("prompt_ids", "completion_ids")
_PER_TOKEN = {"mask": pack_flags, "behaviour_logps": pack_floats, "advantage": pack_floats}
"""The fields of a row that are kept packed, and how."""
_LEAST_TEMPERATURE = 0.01
"""vLLM raises any lower one to this."""


def same_reward(one: float, other: float) -> bool:
    """Whether two rewards differ by rounding alone. Two numbers that float32 tells apart, away from 0, do not."""
    return math.isclose(one, other, rel_tol=5e-8, abs_tol=1e-12)


@dataclass(frozen=True, slots=True)
class Rollout:
    """One completion, as a row to train on. Per-token fields have one entry for each completion token.

    In an episode, the completion is all its turns with the tools' results between them.
    """

    prompt_ids: tuple[int, ...]
    """The prompt that the row is trained under, which need not be the one that it was sampled under."""
    completion_ids: tuple[int, ...]
    text: str = ""
    """The completion, decoded without special tokens."""
    _: KW_ONLY
    finished: bool = True
    """False if the completion was cut off at the length limit."""
    mask: tuple[bool, ...] = ()
    """The tokens that the loss covers and counts. A new row that is given none covers all of them.

    It never covers a tool's result, whatever it is set to.
    """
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
    id: int | None = field(default=None, compare=False)
    """Tells apart rows with the same tokens. The core gives it, and edits that keep the completion keep it.

    It is None on a row that was built by hand, or whose completion was changed. `==` ignores it.
    """
    episode: Episode | None = None
    """None unless tools, an environment or a `rollout_func` with `env_mask` played the row. Read it through `turns`."""
    images: tuple[ImageKey, ...] = ()
    """Keys to the prompt's images. A completion that moves to another prompt needs those of that one: use `under`."""
    values: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """A number for each token, under each name. A token hook reads them through `Tokens.values`."""
    context_ids: tuple[int, ...] | None = None
    """The prompt under which the model of `Needs.comparison` reads the completion. None is the row's own.

    It must hold the same images as the row's own.
    """

    def __post_init__(self) -> None:
        for name in _IDS:
            if type(getattr(self, name)) is not tuple:
                object.__setattr__(self, name, intern_ids(getattr(self, name)))
        tokens = len(self.completion_ids)
        if not len(get_packed_field(self, "mask")):
            object.__setattr__(self, "mask", all_true_flags(tokens))
        for name in _PER_TOKEN:
            value = get_packed_field(self, name)
            if type(value) is PackedValues and len(value) != tokens:
                raise ValueError(f"{name} has {len(value)} entries for {tokens} tokens")
        self._pack_values()
        if self.context_ids is not None and type(self.context_ids) is not tuple:
            object.__setattr__(self, "context_ids", intern_ids(self.context_ids))
        if self.episode is not None and self.length < tokens:
            written = as_array(self.episode.policy_mask(tokens), np.bool_)
            if get_packed_field(self, "mask").array[~written].any():
                object.__setattr__(self, "mask", get_packed_field(self, "mask").array & written)

    def _pack_values(self) -> None:
        values = self.values
        if not isinstance(values, NamedValues):
            values = NamedValues(values) if values else NO_VALUES
            object.__setattr__(self, "values", values)
        for name, per_token in values.packed.items():
            if len(per_token) != len(self.completion_ids):
                raise ValueError(f"values[{name!r}] has {len(per_token)} entries for {len(self.completion_ids)} tokens")

    def __reduce__(self) -> tuple[Any, ...]:
        """Ids travel as arrays, so that those of another rank's row are shared too."""
        return _rebuilt, (type(self), self._fields() | {name: as_array(getattr(self, name), np.int64) for name in _IDS})

    def _fields(self) -> dict[str, Any]:
        return {field.name: get_packed_field(self, field.name) for field in dataclasses.fields(self) if field.init}

    @property
    def turns(self) -> tuple[Turn, ...]:
        """Each run of tokens that the policy wrote, whatever `mask` has become. A row that is no episode has one."""
        episode = self.episode or Episode(spans=((0, len(self.completion_ids)),))
        return episode.turns(self.prompt_ids, self.completion_ids, self.reward or 0.0)

    @property
    def messages(self) -> tuple[Mapping[str, Any], ...]:
        """The completion as the reward functions saw it: the policy's messages, with `tool_calls`, and the tools'."""
        if self.episode is not None and self.episode.messages is not None:
            return self.episode.messages
        return ({"role": "assistant", "content": self.text},)

    @property
    def length(self) -> int:
        """The number of tokens that the policy wrote, which leaves out tools' results."""
        if self.episode is None:
            return len(self.completion_ids)
        return sum(end - start for start, end in self.episode.spans)

    def own(self, per_token: Sequence[T]) -> list[T]:
        """Of one value for each completion token, those of the tokens that the policy wrote."""
        if self.episode is None:
            return list(per_token)
        return list(compress(per_token, self.episode.policy_mask(len(self.completion_ids))))

    def per_token(self, per_turn: Sequence[float]) -> tuple[float, ...]:
        """From one value for each turn, one for each token, with 0 on tools' results. It suits `advantage`."""
        turns, values = self.turns, [0.0] * len(self.completion_ids)
        if len(per_turn) != len(turns):
            raise ValueError(f"there are {len(per_turn)} values for {len(turns)} turns")
        for turn, value in zip(turns, per_turn, strict=True):
            values[turn.start : turn.end] = [float(value)] * (turn.end - turn.start)
        return tuple(values)

    @property
    def fresh(self) -> bool:
        """Whether the policy sampled this row for this batch. Editors replace only such rows."""
        return self.origin == "policy"

    @property
    def awaits_advantage(self) -> bool:
        """Whether it has a reward and no advantage yet. Only such rows share a baseline."""
        return self.reward is not None and self.advantage is None

    @property
    def has_advantage(self) -> bool:
        """Whether any of the policy's tokens has an advantage other than zero."""
        advantage = get_packed_field(self, "advantage")
        return bool(policy_token_values(self, advantage).any() if type(advantage) is PackedValues else advantage)

    @property
    def mean_advantage(self) -> float:
        """Over the policy's tokens; 0 if the row has none yet."""
        advantage = get_packed_field(self, "advantage")
        if type(advantage) is PackedValues:
            return float(policy_token_values(self, advantage).sum()) / max(self.length, 1)
        return advantage or 0.0

    def replace(self, **changes: Any) -> Rollout:
        """A changed copy. New tokens clear the rewards, log-probs, advantage, values and context, unless given too."""
        changed = {name for name in _IDS if name in changes and tuple(changes[name]) != getattr(self, name)}
        if "mask" in changes and not len(changes["mask"]) and "completion_ids" not in changed and self.completion_ids:
            raise ValueError(f"mask has 0 entries for {len(self.completion_ids)} tokens; to train none, make all False")
        stale: dict[str, Any] = {}
        if changed:
            stale = {"rewards": {}, "values": {}}
            stale |= dict.fromkeys(("reward", "correct", "behaviour_logps", "advantage", "context_ids"))
        if "completion_ids" in changed:
            if "text" not in changes:
                raise ValueError("new completion_ids need their `text` too")
            stale |= {"mask": (), "id": None, "episode": self._episode_of(tuple(changes["completion_ids"]))}
        return type(self)(**(self._fields() | stale | changes))

    def _episode_of(self, new_ids: tuple[int, ...]) -> Episode | None:
        """The turns of a new completion. As far as it agrees with this one, tools' results remain such."""
        if self.episode is None:
            return None
        written = [True] * len(new_ids)
        for i, (old, new, was_written) in enumerate(
            zip(self.completion_ids, new_ids, self.episode.policy_mask(len(self.completion_ids)), strict=False)
        ):
            if old != new:
                break
            written[i] = was_written
        return None if all(written) else Episode(spans=find_spans(written))

    def under(self, other: Rollout) -> Rollout:
        """This completion, with its rewards, as an answer to the prompt of `other`.

        An episode from `Run.sample` goes under its own group's prompt, with the first observation that it really had.
        """
        prompt_ids, images = other.prompt_ids, other.images
        if self.episode is not None and self.episode.unguided_prompt_ids is not None:
            prompt_ids, images = self.episode.unguided_prompt_ids, self.images
        if self.episode is not None and self.episode.prompts is not None and prompt_ids != self.prompt_ids:
            raise UsageError(
                "An episode with turn_prompt_ids cannot be moved under another prompt, since only the rollout_func "
                "knows how to build each turn's. Remove the plugin, or keep the episode in one sequence."
            )
        scores = {"rewards": self.rewards, "reward": self.reward, "correct": self.correct}
        return self.replace(prompt_ids=prompt_ids, images=images, **scores)

    def scaled(self, factor: float) -> Rollout:
        """A copy with its advantage, of either form, multiplied by `factor`."""
        advantage = get_packed_field(self, "advantage")
        if advantage is None:
            raise ValueError("the row has no advantage yet; scale it in shape_advantages")
        if type(advantage) is PackedValues:
            return self.replace(advantage=advantage.array.astype(np.float64) * float(factor))
        return self.replace(advantage=advantage * factor)


pack_fields(Rollout, **_PER_TOKEN)


def _rebuilt(kind: type[Rollout], fields: dict[str, Any]) -> Rollout:
    return kind(**fields)


def policy_token_values(row: Rollout, per_token: PackedValues) -> NDArray[np.float64]:
    """As `Rollout.own`, for values that are packed."""
    values = per_token.array.astype(np.float64)
    return values if row.episode is None else values[as_array(row.episode.policy_mask(len(values)), np.bool_)]


def with_context(row: Rollout, context_ids: Sequence[int] | None) -> Rollout:
    """The row's completion after another prompt, for a model to read. None leaves the row as it is."""
    if context_ids is None or tuple(context_ids) == row.prompt_ids:
        return row
    if row.episode is not None and row.episode.prompts is not None:
        raise UsageError(
            "An episode with turn_prompt_ids cannot be read under another prompt, since only the rollout_func knows "
            "how to build each turn's. Remove the plugin, or keep the episode in one sequence."
        )
    return row.replace(prompt_ids=tuple(context_ids))


def count_loss_tokens(row: Rollout) -> int:
    """The number of tokens under the row's mask."""
    return int(np.count_nonzero(get_packed_field(row, "mask").array))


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
        """The row's prompt, with its images in it. It lacks what an environment's `reset` adds."""
        return prompt_with_images(self.row)

    @property
    def flat(self) -> bool:
        """Whether all the total rewards are equal, but for rounding."""
        totals = self.total_rewards
        return not totals or same_reward(min(totals), max(totals))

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
        items = [_last_text(item) if is_chat(item) else item for item in parse_cell(self.row.get(column))]
        return [str(item) for item in items if item is not None and item == item and str(item).strip()]

    def with_rollouts(self, rollouts: Sequence[Rollout]) -> Group:
        """This group, edited."""
        return Group(self.prompt_id, self.row, tuple(rollouts), self.drawn)

    def sibling(self, rollouts: Sequence[Rollout]) -> Group:
        """A new group for the same prompt, with a baseline of its own."""
        return Group(self.prompt_id, self.row, tuple(rollouts))

    def replacing(self, old: Sequence[Rollout], new: Sequence[Rollout]) -> Group:
        """With each of `new` in the place of one of `old`, as far as both go. `old` must be its own fresh rows.

        The row of a request that was skipped takes no other's place.
        """
        swaps = {id(before): after for before, after in zip(old, new, strict=False)}
        if not swaps.keys() <= set(map(id, self.fresh)):
            raise ValueError("only a group's own fresh rows can be replaced")
        swaps = {key: row for key, row in swaps.items() if not was_skipped(row)}
        return self.with_rollouts([swaps.pop(id(rollout), rollout) for rollout in self.rollouts])


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(item, Mapping) and "role" in item for item in cell)


def parse_cell(cell: Any) -> list[Any]:
    """The texts or chats in a dataset's cell. It holds one, or a list of them, or either as JSON."""
    if isinstance(cell, str) and cell.startswith(("[]", '["', "[{", "[[{")):
        with suppress(ValueError):
            parsed = json.loads(cell)
            if is_chat(parsed) or all(map(is_chat, parsed)) or cell[1] == '"':
                cell = parsed
    items = list(cell) if isinstance(cell, list | tuple) else [cell]
    if items and all(isinstance(item, Mapping) for item in items):  # one chat. A lone message may lack its role.
        return [[{"role": "assistant", **message} for message in items]]
    return items


def _last_text(chat: Sequence[Mapping[str, Any]]) -> str:
    return "".join(str(part.get("text") or "") for part in as_content_parts(chat[-1].get("content")))


def was_skipped(row: Rollout) -> bool:
    """Whether it only holds the place of a request that vLLM skipped: it is scored, with no text and no mask."""
    return bool(row.rewards) and not row.text and not count_loss_tokens(row)


def flatten_groups(groups: Sequence[Group]) -> tuple[list[Rollout], list[int]]:
    """The rows, and the index of each one's group."""
    return [r for group in groups for r in group.rollouts], [i for i, g in enumerate(groups) for _ in g.rollouts]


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
    temperature: float | None = None
    """To sample at: 0 for greedy decoding, or at least 0.01. By default the run's.

    The row's log-probs are taken at the run's in any case, and nothing corrects for the difference, not even vLLM's
    correction. To do that, give the row `behaviour_logps` from `Run.logprobs` at this temperature.
    """

    def __post_init__(self) -> None:
        if isinstance(self.prefix, str):
            raise TypeError("a prefix is token ids, such as the completion_ids from run.rollout_from_text")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {self.max_tokens}")
        if self.temperature and not _LEAST_TEMPERATURE <= self.temperature < math.inf:
            raise ValueError(f"a temperature must be 0, or finite and at least 0.01, not {self.temperature}")
        object.__setattr__(self, "prefix", tuple(map(int, self.prefix)))


@dataclass(frozen=True, slots=True)
class LogProbs:
    """A model on one completion, per token, at the sampling temperature. Both are 0 on tools' results."""

    logps: tuple[float, ...]
    entropy: tuple[float, ...]
    """Over the whole vocabulary, in nats. It is empty for any model but the policy."""

    def __reduce__(self) -> tuple[Any, ...]:
        return LogProbs, (get_packed_field(self, "logps"), get_packed_field(self, "entropy"))


pack_fields(LogProbs, logps=pack_floats, entropy=pack_floats)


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
    sampler_logps: Tensor | None = None
    """On a micro-batch: what vLLM or a `rollout_func` reported for each token, and `old_logps` where neither did."""
    top_logps: Tensor | None = None
    """`(B, T, k)`, for a plugin whose `Needs.comparison` is a `TopK`: the policy's, with gradient, likeliest first.

    They are normalised over the whole vocabulary.
    """
    other_top_logps: Tensor | None = None
    """Likewise, the other model's at the same tokens, without gradient."""
    divergence: Tensor | None = None
    """With gradient, for a plugin whose `Needs.comparison` is a `Divergence`."""
    other_logps: Tensor | None = None
    """With either comparison, the other model's log-probs of the completion."""

    def values(self, name: str, missing: float | Tensor = 0.0) -> Tensor:
        """`Rollout.values` of this name as `(B, T)`, with `missing` in the rows that lack it, and outside `mask`."""
        from trl_ext.kernels import pad_rows  # here, so that listing plugins need not load torch

        rows = [cast(NamedValues, row.values).packed.get(name, ()) for row in self.rollouts]
        padded = pad_rows(rows, math.nan, width=self.mask.shape[1], device=self.mask.device)
        return padded.where(self.mask & ~padded.isnan(), missing)
