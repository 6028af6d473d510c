"""Multi-turn episodes: rollouts in which tools, an environment or a `rollout_func` wrote part of the completion."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

Ids = tuple[int, ...]
"""Token ids."""
Span = tuple[int, int]
"""The start and the exclusive end of a range of tokens."""

ImageKey = tuple[int, int] | str | bytes
"""A reference to an image: (prompt id, index within that prompt) in the training set, a path, or a PNG's bytes."""


@dataclass(frozen=True, slots=True)
class Turn:
    """A consecutive span of tokens that the policy wrote: `completion_ids[start:end]` of its rollout."""

    start: int
    end: int
    reward: float
    """The turn's reward. By default, the last turn gets the rollout's `reward` and the other turns get 0."""
    state: Hashable
    """The state in which the turn began. By default, the token ids of the preceding prompt or tool results."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """What was recorded while an episode was rolled out. Checkpoints store this class by its name and field names."""

    spans: tuple[Span, ...]
    """Each turn's position in the completion."""
    rewards: tuple[float, ...] | None = None
    """Each turn's reward. None gives the default of `Turn.reward`."""
    states: tuple[Hashable, ...] | None = None
    """Each turn's state. None gives `prompts` if there are any, and otherwise the default of `Turn.state`."""
    prompts: tuple[Ids, ...] | None = None
    """Each turn's prompt, if it was rebuilt for that turn. None means that a turn saw everything before it."""
    messages: tuple[Mapping[str, Any], ...] | None = None
    """The completion as chat messages, as the reward functions saw it."""
    images: tuple[ImageKey, ...] = ()
    """The images that tools returned."""
    unguided_prompt_ids: Ids | None = None
    """If a plugin replaced the prompt: the dataset's prompt, with this episode's first observation."""

    def turns(self, prompt_ids: Ids, completion_ids: Ids, reward: float) -> tuple[Turn, ...]:
        """Build the turns, given the rollout's tokens and total reward."""
        rewards = self.rewards or (*[0.0] * (len(self.spans) - 1), reward)
        states = self.states or self.prompts or self._observations(prompt_ids, completion_ids)
        return tuple(Turn(start, end, rewards[i], states[i]) for i, (start, end) in enumerate(self.spans))

    def policy_mask(self, length: int) -> list[bool]:
        """Return, for each of the completion's `length` tokens, whether the policy wrote it."""
        mask = [False] * length
        for start, end in self.spans:
            mask[start:end] = [True] * (end - start)
        return mask

    def _observations(self, prompt_ids: Ids, completion_ids: Ids) -> list[Ids]:
        """Return the tokens that precede each turn: the prompt for the first turn, and tool results after that."""
        observations, prefix, previous_end = [], prompt_ids, 0
        for start, end in self.spans:
            observations.append(prefix + completion_ids[previous_end:start])
            prefix, previous_end = (), end
        return observations


def find_spans(mask: Sequence[int]) -> tuple[Span, ...]:
    """Return the span of each run of consecutive 1s in the mask."""
    spans, start = [], 0
    for is_set, run in groupby(map(bool, mask)):
        end = start + len(list(run))
        if is_set:
            spans.append((start, end))
        start = end
    return tuple(spans)


class AgentSetup(NamedTuple):
    """Which of TRL's agent features a run uses."""

    tools: bool = False
    environment: bool = False
    rollout_func: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> AgentSetup:
        """Detect the features from a trainer's keyword arguments."""
        return cls(*(bool(arguments.get(name)) for name in ("tools", "environment_factory", "rollout_func")))

    @property
    def always_episodes(self) -> bool:
        """Whether all rollouts are known to be episodes. A `rollout_func`'s are only if it returns `env_mask`."""
        return self.tools or self.environment

    @property
    def can_replay_turns(self) -> bool:
        """Whether an episode can start from given turns. A `rollout_func` has its own loop, which does not allow it."""
        return self.always_episodes and not self.rollout_func


class EpisodeStart(NamedTuple):
    """How to start an episode that a plugin has requested."""

    prompt: str | list[dict[str, Any]] | None = None
    """Replaces the dataset's prompt. An environment is still reset with the dataset row."""
    turns: tuple[Ids, ...] = ()
    """The first turns, which are replayed and not sampled. Their tool calls are executed."""


def encode_solution_turns(turns: Sequence[str | Mapping[str, Any]]) -> str:
    """Serialise an episode's turns as one string, for a dataset's solution column.

    Each turn is either the text exactly as the policy wrote it, including control tokens, or a message with `content`,
    `reasoning` and `tool_calls` for the chat template to render.
    """
    return json.dumps({"turns": list(turns)}, ensure_ascii=False, default=str)


def decode_solution_turns(text: str) -> list[str | dict[str, Any]] | None:
    """Parse a string from `encode_solution_turns`. Return None for any other text."""
    try:
        solution = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(solution, dict) or list(solution) != ["turns"] or not isinstance(solution["turns"], list):
        return None
    return [turn if isinstance(turn, dict) else str(turn) for turn in solution["turns"]] or None
