"""Keeps the ranks in step through TRL's loop of tool calls, in which each has as many turns as its longest episode.

Follows one call of TRL's generation, and says what each of its episodes consisted of.

Has TRL's loop play episodes that begin otherwise: under a plugin's prompt, or with turns that are given.

Has a sampler draw TRL's turns: with one cache for all of an episode's turns, and a budget for each row.
"""

import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from trl_ext.api.episodes import Episode, EpisodeStart, Ids, find_spans
from trl_ext.api.types import Prompt
from trl_ext.backend import trl_api
from trl_ext.backend.records import Sampler
from trl_ext.errors import UsageError
from trl_ext.fast.kv_cache import KVCache
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.images import as_content_parts, prompt_with_images
from trl_ext.utils.patching import patch_attributes


@contextmanager
def turn_by_turn(trainer: Any, ranks: Ranks, sit_out: Callable[[], None]) -> Iterator[None]:
    """The ranks meet before each turn. One whose episodes have ended calls `sit_out` for each turn of the others."""
    generate = trainer._generate_single_turn

    def any_goes_on(own: bool) -> bool:
        ranks.sync_errors()
        return any(ranks.gather([own]))

    def generate_in_step(*args: Any, **kwargs: Any) -> Any:
        any_goes_on(True)
        return generate(*args, **kwargs)

    with patch_attributes(trainer, _generate_single_turn=generate_in_step):
        yield
    while any_goes_on(False):
        sit_out()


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


def build_guided_prompt(start: EpisodeStart, row: dict[str, Any], observed: Prompt) -> Prompt:
    """The prompt to play under. `observed` is the row's own, to which TRL has added what `reset` returned."""
    if start.prompt is None:
        return observed
    own = prompt_with_images(row)
    if isinstance(start.prompt, str) or isinstance(own, str) or isinstance(observed, str):
        return start.prompt
    observation = _added(as_content_parts(own[-1]["content"]), as_content_parts(observed[-1]["content"]))
    *earlier, last = start.prompt
    if isinstance(last["content"], str) and all(part["type"] == "text" for part in observation):
        return [*earlier, last | {"content": last["content"] + "".join(part["text"] for part in observation)}]
    return [*earlier, last | {"content": as_content_parts(last["content"]) + observation}]


def _added(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What a message has gained: text at the end of its last part, and further parts."""
    last = len(before) - 1
    text = (after[last].get("text") or "")[len(before[last].get("text") or "") :]
    grown = as_content_parts(text) if text else []
    return grown + after[last + 1 :]


class TurnReplayer:
    """Stands in for `_generate_single_turn`. The nth call is the nth turn of every episode that still goes on.

    Args:
        briefly: Within it, sampling may stop early, since all that it gives will be thrown away.
    """

    def __init__(
        self,
        generate: Callable[..., Any],
        starts: Sequence[EpisodeStart],
        briefly: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._generate, self._starts, self._briefly = generate, starts, briefly
        self._turn = 0
        self._so_far: dict[int, list[int]] = {row: [] for row in range(len(starts))}
        """The tokens of each episode that had the previous turn."""

    def __call__(self, contexts: list[list[int]], images: Any, fields: Any, *args: Any, **kwargs: Any) -> Any:
        rows = self._rows_of(contexts)
        scripts = [self._starts[row].turns for row in rows]
        given = {i: list(script[self._turn]) for i, script in enumerate(scripts) if self._turn < len(script)}
        places = list(range(len(contexts)))
        if not images:  # which TRL has already turned into tensors for all the rows
            places = [i for i in places if i not in given] or places[:1]  # other ranks may need this one's call
            fields = {}
        with self._briefly() if len(given) == len(contexts) else nullcontext():
            sampled, sampled_logps, *_ = self._generate([contexts[i] for i in places], images, fields, *args, **kwargs)

        by_place = dict(zip(places, sampled, strict=True)) | given
        ids = [by_place[i] for i in range(len(contexts))]
        logps = None if sampled_logps is None else [[math.nan] * len(turn) for turn in ids]
        self._so_far = {row: [*context, *turn] for row, context, turn in zip(rows, contexts, ids, strict=True)}
        self._turn += 1
        return trl_api.as_generated(ids, logps)

    def _rows_of(self, contexts: Sequence[list[int]]) -> list[int]:
        """TRL keeps the episodes in order, and leaves out those that have ended."""
        candidates = iter(self._so_far.items())
        return [next(row for row, ids in candidates if context[: len(ids)] == ids) for context in contexts]


class TurnSampler:
    """For one call of TRL's generation, within which the weights do not change."""

    def __init__(self, trainer: Any, sampler: Sampler, temperatures: Sequence[float | None] = ()) -> None:
        """`temperatures` has one for each row, if there is only one turn and some row has its own."""
        self._trainer, self._sampler, self._temperatures = trainer, sampler, temperatures
        self._cache = KVCache(persistent=True)
        self._prompts: dict[bytes, int] = {}
        """The episodes' prompts and their lengths, once the first turn is over."""

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Only TRL's own turns get the cache. A tool may call `generate` too, and with another adapter."""
        trainer, generate = self._trainer, self._trainer._generate_single_turn
        model = trainer.accelerator.unwrap_model(trainer.model)

        def generate_turn(contexts: list[list[int]], *args: Any, **kwargs: Any) -> Any:
            budgets = [self._remaining_tokens(context) for context in contexts] if self._prompts else None
            cache = self._cache if trainer.tools else None
            sample = partial(self._sampler, budgets=budgets, cache=cache, temperatures=self._temperatures)
            with patch_attributes(model, generate=sample):
                return generate(contexts, *args, **kwargs)

        try:
            with (
                patch_attributes(model, generate=self._sampler),
                patch_attributes(trainer, _generate_single_turn=generate_turn),
            ):
                yield
        finally:
            self._cache.clear()

    @contextmanager
    def later_turns(self, prompt_ids: Sequence[Sequence[int]]) -> Iterator[None]:
        """Wraps TRL's loop of tool calls. The cache is freed after it, since a reward model may need the memory."""
        with patch_attributes(self, _prompts={_as_bytes(ids): len(ids) for ids in prompt_ids}):
            yield
        self._cache.clear()

    def generate_dummy(self) -> None:
        self._sampler.generate_dummy()

    def _remaining_tokens(self, context: list[int]) -> int:
        """The most tokens that TRL would keep of the turn after this context, but at least one.

        If the context begins with several of the prompts, the longest leaves the most, so no turn is cut too soon.
        """
        text = _as_bytes(context)
        prompt = max((size for own, size in self._prompts.items() if text.startswith(own)), default=len(context))
        return max(int(self._trainer.max_completion_length) - (len(context) - prompt), 1)


def _as_bytes(ids: Sequence[int]) -> bytes:
    return array("q", ids).tobytes()
