"""Follows one call of TRL's generation, and says what each of its episodes consisted of."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

from trl_ext.api.episodes import Episode, Ids, find_spans
from trl_ext.errors import UsageError
from trl_ext.utils.patching import patch_attributes

STATE, REWARD = "turn_state", "reward_so_far"
"""The attributes by which an environment gives each turn a state and a reward."""
TURN_PROMPTS = "turn_prompt_ids"
_TURN_FIELDS = ("turn_rewards", "turn_states", TURN_PROMPTS)


class _Reading(NamedTuple):
    """An environment at one moment. Each field is None if it lacks that attribute."""

    state: tuple[Hashable] | None
    reward: float | None


class TurnRecorder:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._readings: list[list[_Reading]] = []
        """For each turn, for each row: its environment as the turn began. TRL plays all rows' nth turns together."""
        self.fault: str | None = None
        """What is wrong with a `rollout_func`'s `turn_rewards` or `turn_states`, which were then passed over."""

    def read_environments(self) -> None:
        self._readings.append([_read(environment) for environment in self._trainer.environments or ()])

    @contextmanager
    def between_turns(self) -> Iterator[None]:
        """Read the environments before each turn of TRL's loop of tool calls."""
        trainer, loop = self._trainer, self._trainer._tool_call_loop

        def watched_loop(*args: Any, **kwargs: Any) -> Any:
            generate = trainer._generate_single_turn

            def read_and_generate(*args: Any, **kwargs: Any) -> Any:
                self.read_environments()
                return generate(*args, **kwargs)

            with patch_attributes(trainer, _generate_single_turn=read_and_generate):
                return loop(*args, **kwargs)

        with patch_attributes(trainer, _tool_call_loop=watched_loop):
            yield

    def episodes(self, generated: Any, fields: Mapping[str, Any]) -> list[Episode] | None:
        """Call it once the rows are scored. `generated` is what `_generate` returned. None if they are no episodes."""
        _, completion_ids, masks, completions = generated[:4]
        if masks is None and not self._trainer.environments and fields.keys().isdisjoint(_TURN_FIELDS):
            return None
        at_the_end = [_read(environment) for environment in self._trainer.environments or ()]
        episodes = []
        for row, ids in enumerate(completion_ids):
            spans = find_spans([1] * len(ids) if masks is None else masks[row])
            rewards, states = None, None
            if at_the_end and len(spans) <= len(self._readings):
                rewards, states = _from_readings([turn[row] for turn in self._readings[: len(spans)]], at_the_end[row])
            try:
                rewards = _per_turn(fields, "turn_rewards", row, len(spans), _number) or rewards
                states = _per_turn(fields, "turn_states", row, len(spans), _key) or states
            except UsageError as error:
                self.fault = str(error)
            episode = Episode(
                spans=spans,
                rewards=rewards,
                states=states,
                prompts=_per_turn(fields, TURN_PROMPTS, row, len(spans), _ids),
                messages=_without_pixels(completions[row]),
            )
            episodes.append(episode)
        return episodes


def _read(environment: Any) -> _Reading:
    try:
        state = (_key(getattr(environment, STATE)),) if hasattr(environment, STATE) else None
        return _Reading(state, _number(getattr(environment, REWARD)) if hasattr(environment, REWARD) else None)
    except ValueError as error:
        name = type(environment).__name__
        raise UsageError(f"Of the attributes {STATE} and {REWARD} of the environment {name}, one {error}.") from None


def _from_readings(
    before: Sequence[_Reading], at_the_end: _Reading
) -> tuple[tuple[float, ...] | None, tuple[Hashable, ...] | None]:
    """The turns' rewards and states. A turn earns what the running total gains until the next one begins."""
    rewards, states = None, None
    if at_the_end.reward is not None:
        totals = [reading.reward or 0.0 for reading in (*before, at_the_end)]
        rewards = tuple(totals[i + 1] - totals[i] for i in range(len(before)))
    if any(reading.state for reading in before):
        states = tuple(reading.state[0] if reading.state else None for reading in before)
    return rewards, states


def _per_turn(fields: Mapping[str, Any], name: str, row: int, turns: int, convert: Any) -> tuple[Any, ...] | None:
    """One row's entry in a field of a `rollout_func`."""
    if fields.get(name) is None:
        return None
    cure = "Give each row a list with one entry for each run of 1s in its env_mask."
    try:
        values = list(fields[name][row])
    except (TypeError, LookupError):
        raise UsageError(f"rollout_func's {name} has no list for row {row}. {cure}") from None
    if len(values) != turns:
        raise UsageError(f"rollout_func's {name} has {len(values)} entries for row {row}, of {turns} turns. {cure}")
    try:
        return tuple(map(convert, values))
    except ValueError as error:
        raise UsageError(f"In row {row} of rollout_func's {name}, an entry {error}.") from None


def _number(value: Any) -> float:
    number = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(number, Real) or not math.isfinite(number):
        raise ValueError(f"is {value!r:.60}, but a reward must be a finite number")
    return float(number)


def _ids(value: Any) -> Ids:
    ids = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(ids, list | tuple) or not ids or not all(isinstance(token, int) for token in ids):
        raise ValueError(f"is {value!r:.60}, but a prompt must be a list of one or more token ids")
    return tuple(ids)


def _key(state: Any) -> Hashable:
    """A copy of the state that cannot change, is equal on every rank, and can be saved."""
    if hasattr(state, "tolist"):  # tensors and arrays
        state = state.tolist()
    if state is None or type(state) in (bool, int, float, str, bytes):
        return state  # type: ignore[no-any-return]
    if isinstance(state, list | tuple):
        return tuple(map(_key, state))
    if isinstance(state, set | frozenset):
        return frozenset(map(_key, state))
    if isinstance(state, Mapping):
        return frozenset((_key(name), _key(value)) for name, value in state.items())
    if " at 0x" in repr(state):
        raise ValueError(f"is a {type(state).__name__}, but a state must be a text, a number or a tuple of such")
    return repr(state)  # of an enum or a dataclass, say


def _without_pixels(completion: Any) -> tuple[dict[str, Any], ...] | None:
    """The messages, in which a tool's image has left only its place."""
    if isinstance(completion, str):
        return None
    messages = []
    for message in completion:
        if isinstance(message.get("content"), list):
            parts = [{"type": "image"} if part.get("type") == "image" else part for part in message["content"]]
            message = message | {"content": parts}
        messages.append(dict(message))
    return tuple(messages)
