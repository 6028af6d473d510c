"""What a row knows of its turns, when tools, an environment or a `rollout_func` have written part of it."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

Ids = tuple[int, ...]
Span = tuple[int, int]

ImageKey = tuple[int, int] | str | bytes
"""Where an image is: in the training set, as (prompt id, its place in that prompt); at a path; or here, as a PNG."""


@dataclass(frozen=True, slots=True)
class Turn:
    """One run of tokens that the policy wrote: `completion_ids[start:end]` of its row."""

    start: int
    end: int
    reward: float
    """What the turn earned. By default the row's `reward` falls on its last turn, and the others have 0."""
    state: Hashable
    """Where the turn began. By default the token ids of what came just before it: the prompt, or the tools' results."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """What was fixed when an episode was played. Each None stands for the default."""

    spans: tuple[Span, ...]
    """The start and the end of each turn in the completion."""
    rewards: tuple[float, ...] | None = None
    states: tuple[Hashable, ...] | None = None
    prompts: tuple[Ids, ...] | None = None
    """What each turn read, where that was built afresh and is not all that came before it."""
    messages: tuple[Mapping[str, Any], ...] | None = None
    images: tuple[ImageKey, ...] = ()
    """Those that tools returned."""
    unguided_prompt_ids: Ids | None = None
    """If a plugin chose the prompt: the dataset's, with the first observation that the environment really gave."""

    def turns(self, prompt_ids: Ids, completion_ids: Ids, reward: float) -> tuple[Turn, ...]:
        rewards = self.rewards or (*[0.0] * (len(self.spans) - 1), reward)
        states = self.states or self.prompts or self._observations(prompt_ids, completion_ids)
        return tuple(Turn(start, end, rewards[i], states[i]) for i, (start, end) in enumerate(self.spans))

    def policy_mask(self, length: int) -> list[bool]:
        """For each token of the completion, whether the policy wrote it."""
        flags = [False] * length
        for start, end in self.spans:
            flags[start:end] = [True] * (end - start)
        return flags

    def _observations(self, prompt_ids: Ids, completion_ids: Ids) -> list[Ids]:
        observations, before, previous_end = [], prompt_ids, 0
        for start, end in self.spans:
            observations.append(before + completion_ids[previous_end:start])
            before, previous_end = (), end
        return observations


def find_spans(mask: Sequence[int]) -> tuple[Span, ...]:
    """The runs of 1s."""
    spans, start = [], 0
    for is_written, run in groupby(map(bool, mask)):
        end = start + len(list(run))
        if is_written:
            spans.append((start, end))
        start = end
    return tuple(spans)


class AgentSetup(NamedTuple):
    """What takes part in a run's rollouts, besides the model."""

    tools: bool = False
    environment: bool = False
    rollout_func: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> AgentSetup:
        """From the arguments of a trainer."""
        return cls(*(bool(arguments.get(name)) for name in ("tools", "environment_factory", "rollout_func")))

    @property
    def always_episodes(self) -> bool:
        """Whether every rollout is an episode. Those of a `rollout_func` are so only if it returns `env_mask`."""
        return self.tools or self.environment

    @property
    def can_replay_turns(self) -> bool:
        """Whether given turns can take the place of the policy's."""
        return self.always_episodes and not self.rollout_func


class EpisodeStart(NamedTuple):
    """How an episode begins that a plugin has asked for."""

    prompt: str | list[dict[str, Any]] | None = None
    """In place of the dataset's. An environment is still reset with the dataset's row."""
    turns: tuple[Ids, ...] = ()
    """Played in place of the policy's first turns. Their tool calls are really made."""


def encode_solution_turns(turns: Sequence[str | Mapping[str, Any]]) -> str:
    """An episode as the text of a column of solutions.

    A turn is a text as the policy wrote it, control tokens and all, or a message for the chat template to write, with
    `content`, `reasoning` and `tool_calls`.
    """
    return json.dumps({"turns": list(turns)}, ensure_ascii=False, default=str)


def decode_solution_turns(text: str) -> list[str | dict[str, Any]] | None:
    """The inverse of `encode_solution_turns`. None for any other text."""
    try:
        solution = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(solution, dict) or list(solution) != ["turns"] or not isinstance(solution["turns"], list):
        return None
    return [turn if isinstance(turn, dict) else str(turn) for turn in solution["turns"]] or None
