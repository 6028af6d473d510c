"""Episodes of several turns, as TRL's tool loop or a `rollout_func` produces them.

- `TurnRecorder` finds each turn's span, reward and state.
- `TurnReplayer` and `build_guided_prompt` let an episode begin with given turns, or with a plugin's prompt.
- `TurnSampler` runs the group sampler on the turns, with one KV cache and one gathering of the weights for all of them.

TRL samples the nth turn of all its unfinished episodes in one call of `_generate_single_turn`.
"""

import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from trl_ext.api.episodes import Episode, EpisodeStart, Ids, find_spans
from trl_ext.api.types import Prompt
from trl_ext.backend.loop import TrlLog
from trl_ext.backend.records import Sampler
from trl_ext.backend.trl_api import GenerateResult, TurnResult
from trl_ext.backend.whole_weights import gather_weights, has_room_for_weights
from trl_ext.errors import UsageError
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.images import as_content_parts, prompt_with_images
from trl_ext.utils.patching import patch_attributes

_STATE_ATTRIBUTE, _REWARD_ATTRIBUTE = "turn_state", "reward_so_far"
"""The attributes through which an environment gives each turn a state and a reward."""
TURN_PROMPTS_FIELD = "turn_prompt_ids"
_TURN_FIELDS = ("turn_rewards", "turn_states", TURN_PROMPTS_FIELD)
"""The fields in which a `rollout_func` describes its turns."""


def any_rank_has_turn(ranks: Ranks, has_turn: bool) -> bool:
    """Wait for all ranks, and return whether any has another turn to sample. Every rank must call this."""
    ranks.sync_errors()
    return any(ranks.gather([has_turn]))


# Checking a rollout_func's output


def guard_rollout_func(trainer: Any) -> AbstractContextManager[None]:
    """Check what the trainer's `rollout_func` returns in the block, and raise any rank's error on all ranks."""
    rollout_func = trainer.rollout_func

    def call_and_check(*args: Any, **kwargs: Any) -> Any:
        with Ranks(trainer.accelerator).propagate_errors():
            output = rollout_func(*args, **kwargs)
            fix = "Give it an end token at least."
            check_no_empty_completion(output.get("completion_ids", ()), "rollout_func", fix)
            _check_env_mask(output)
        return output

    return patch_attributes(trainer, rollout_func=call_and_check if rollout_func else None)


def check_no_empty_completion(completion_ids: Sequence[Sequence[int]], source: str, fix: str) -> None:
    """Raise if a completion has no tokens. `source` names what produced the completions."""
    if not all(map(len, completion_ids)):
        raise UsageError(f"{source} gave a completion without any token, which cannot be trained on. {fix}")


def _check_env_mask(output: Mapping[str, Any]) -> None:
    if output.get("env_mask") is None:
        return
    if list(map(len, output["env_mask"])) != list(map(len, output.get("completion_ids", ()))):
        raise UsageError(
            "rollout_func's env_mask does not have the lengths of its completion_ids. Give one entry for each token: "
            "1 if the policy wrote it, and 0 if not."
        )


# Recording turns


class _EnvironmentReading(NamedTuple):
    """An environment's state and running reward at one moment. A field is None if it lacks that attribute."""

    state: tuple[Hashable] | None
    """Wrapped in a tuple, since the state itself may be None."""
    reward: float | None


class TurnRecorder:
    """Follows one call of TRL's generation, and describes each completion as an `Episode`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._readings: list[list[_EnvironmentReading]] = []
        """For each turn and each row, the row's environment as the turn began."""
        self.field_error: str | None = None
        """What is wrong with a `rollout_func`'s `turn_rewards` or `turn_states`, which were then ignored."""

    def read_environments(self) -> None:
        """Record every environment's state and running reward. Call this just before each turn is sampled."""
        self._readings.append(self._read_all())

    def _read_all(self) -> list[_EnvironmentReading]:
        return [_read_environment(environment) for environment in self._trainer.environments or ()]

    def build_episodes(self, generated: GenerateResult) -> list[Episode] | None:
        """Return an episode for each completion, or None if these are plain single-turn completions.

        Call this after scoring, since an environment's `get_reward` may still add to its running reward.
        """
        fields, masks = generated.extra_fields, generated.tool_mask
        if masks is None and not self._trainer.environments and fields.keys().isdisjoint(_TURN_FIELDS):
            return None
        final_readings = self._read_all()
        episodes = []
        for row, ids in enumerate(generated.completion_ids):
            spans = find_spans([1] * len(ids) if masks is None else masks[row])
            rewards, states = None, None
            if final_readings and len(spans) <= len(self._readings):
                readings = [turn[row] for turn in self._readings[: len(spans)]]
                rewards, states = _turn_rewards_and_states(readings, final_readings[row])
            try:
                rewards = _read_turn_field(fields, "turn_rewards", row, len(spans), _to_reward) or rewards
                states = _read_turn_field(fields, "turn_states", row, len(spans), _to_state_key) or states
            except UsageError as error:
                self.field_error = str(error)
            episode = Episode(
                spans=spans,
                rewards=rewards,
                states=states,
                prompts=_read_turn_field(fields, TURN_PROMPTS_FIELD, row, len(spans), _to_prompt_ids),
                messages=_strip_images(generated.completions[row]),
            )
            episodes.append(episode)
        return episodes


def _read_environment(environment: Any) -> _EnvironmentReading:
    def read(attribute: str, convert: Callable[[Any], Any]) -> Any:
        try:
            return convert(getattr(environment, attribute))
        except ValueError as error:
            raise UsageError(f"In the environment {type(environment).__name__}, {attribute} {error}.") from None

    state = (read(_STATE_ATTRIBUTE, _to_state_key),) if hasattr(environment, _STATE_ATTRIBUTE) else None
    reward = read(_REWARD_ATTRIBUTE, _to_reward) if hasattr(environment, _REWARD_ATTRIBUTE) else None
    return _EnvironmentReading(state, reward)


def _turn_rewards_and_states(
    before_turns: Sequence[_EnvironmentReading], final: _EnvironmentReading
) -> tuple[tuple[float, ...] | None, tuple[Hashable, ...] | None]:
    """Return one episode's turn rewards and states. A turn earns what the running total gains until the next turn."""
    rewards, states = None, None
    if final.reward is not None:
        totals = [reading.reward or 0.0 for reading in (*before_turns, final)]
        rewards = tuple(totals[i + 1] - totals[i] for i in range(len(before_turns)))
    if any(reading.state for reading in before_turns):
        states = tuple(reading.state[0] if reading.state else None for reading in before_turns)
    return rewards, states


def _read_turn_field(
    fields: Mapping[str, Any], name: str, row: int, turn_count: int, convert: Any
) -> tuple[Any, ...] | None:
    """Return one row's values in a per-turn field of a `rollout_func`, converted. None if the field is absent."""
    if fields.get(name) is None:
        return None
    fix = "Give each row a list with one entry for each run of 1s in its env_mask."
    try:
        values = list(fields[name][row])
    except (TypeError, LookupError):
        raise UsageError(f"rollout_func's {name} has no list for row {row}. {fix}") from None
    if len(values) != turn_count:
        raise UsageError(f"rollout_func's {name} has {len(values)} entries for row {row}, of {turn_count} turns. {fix}")
    try:
        return tuple(map(convert, values))
    except ValueError as error:
        raise UsageError(f"In row {row} of rollout_func's {name}, an entry {error}.") from None


def _to_reward(value: Any) -> float:
    number = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(number, Real) or not math.isfinite(number):
        raise ValueError(f"is {value!r:.60}, but a reward must be a finite number")
    return float(number)


def _to_prompt_ids(value: Any) -> Ids:
    ids = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(ids, list | tuple) or not ids or not all(isinstance(token, int) for token in ids):
        raise ValueError(f"is {value!r:.60}, but a prompt must be a list of one or more token ids")
    return tuple(ids)


def _to_state_key(state: Any) -> Hashable:
    """Return an immutable copy of a state, which compares equal on every rank and can be saved in a checkpoint."""
    if hasattr(state, "tolist"):  # tensors and arrays
        state = state.tolist()
    if state is None or type(state) in (bool, int, float, str, bytes):
        return state  # type: ignore[no-any-return]
    if isinstance(state, list | tuple):
        return tuple(map(_to_state_key, state))
    if isinstance(state, set | frozenset):
        return frozenset(map(_to_state_key, state))
    if isinstance(state, Mapping):
        return frozenset((_to_state_key(name), _to_state_key(value)) for name, value in state.items())
    if " at 0x" in repr(state):  # a memory address, which no other environment would share
        raise ValueError(f"is a {type(state).__name__}, but a state must be a text, a number or a tuple of such")
    return repr(state)  # an enum or a dataclass, for example


def _strip_images(completion: Any) -> tuple[dict[str, Any], ...] | None:
    """Return a completion's messages with a placeholder for each image. None for a plain-text completion."""
    if isinstance(completion, str):
        return None
    messages = []
    for message in completion:
        if isinstance(message.get("content"), list):
            parts = [{"type": "image"} if part.get("type") == "image" else part for part in message["content"]]
            message = message | {"content": parts}
        messages.append(dict(message))
    return tuple(messages)


# Episodes that begin with a plugin's prompt, or with given turns


def build_guided_prompt(start: EpisodeStart, row: dict[str, Any], observed: Prompt) -> Prompt:
    """Return the prompt that an episode is sampled from: the start's prompt, plus the environment's first observation.

    Args:
        start: If it has no prompt, `observed` is returned.
        row: The dataset row.
        observed: The row's prompt, to which TRL has appended whatever the environment's `reset` returned.
    """
    if start.prompt is None:
        return observed
    original = prompt_with_images(row)
    if isinstance(start.prompt, str) or isinstance(original, str) or isinstance(observed, str):
        return start.prompt
    observation = _appended_parts(as_content_parts(original[-1]["content"]), as_content_parts(observed[-1]["content"]))
    *earlier, last = start.prompt
    if isinstance(last["content"], str) and all(part["type"] == "text" for part in observation):
        return [*earlier, last | {"content": last["content"] + "".join(part["text"] for part in observation)}]
    return [*earlier, last | {"content": as_content_parts(last["content"]) + observation}]


def _appended_parts(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return what a message's content has gained: text at the end of its last part, and any further parts."""
    last = len(before) - 1
    text = (after[last].get("text") or "")[len(before[last].get("text") or "") :]
    return (as_content_parts(text) if text else []) + after[last + 1 :]


class TurnReplayer:
    """Substitutes the given turns of `EpisodeStart`s for sampled ones. TRL then runs their tool calls as usual.

    For each turn, call `select_prompts`, sample what it returns, and pass the result to `merge`.
    """

    def __init__(self, starts: Sequence[EpisodeStart]) -> None:
        self._starts = starts
        self._turn = 0
        self._tokens_so_far: dict[int, list[int]] = {row: [] for row in range(len(starts))}
        """For each episode that took part in the previous turn, its tokens up to the end of that turn."""
        # These describe the current turn. An index is a position in that turn's prompts.
        self._prompt_ids: list[list[int]] = []
        self._rows: list[int] = []
        self._replayed: dict[int, list[int]] = {}
        self._sampled_indices: list[int] = []

    @property
    def replays_every_row(self) -> bool:
        """Whether nothing that is sampled for the current turn will be used."""
        return len(self._replayed) == len(self._prompt_ids)

    def select_prompts(self, prompt_ids: list[list[int]], has_images: bool) -> list[list[int]]:
        """Begin a turn, and return those of its prompts that must be sampled.

        At least one is, since other ranks may need this rank in their call. With images all are, so that the prompts
        line up with their images, and sharded vision layers are run on every rank.
        """
        self._prompt_ids, self._rows = prompt_ids, self._match_rows(prompt_ids)
        given_turns = [self._starts[row].turns for row in self._rows]
        self._replayed = {i: list(turns[self._turn]) for i, turns in enumerate(given_turns) if self._turn < len(turns)}
        indices = list(range(len(prompt_ids)))
        if not has_images:
            indices = [i for i in indices if i not in self._replayed] or indices[:1]
        self._sampled_indices = indices
        return [prompt_ids[i] for i in self._sampled_indices]

    def merge(self, sampled: TurnResult) -> TurnResult:
        """End the turn, and return a completion for each of its prompts. The sampler's log-probs all become NaN."""
        by_index = dict(zip(self._sampled_indices, sampled.completion_ids, strict=True)) | self._replayed
        turns = [by_index[i] for i in range(len(self._prompt_ids))]
        logps = None if sampled.logprobs is None else [[math.nan] * len(turn) for turn in turns]
        episodes = zip(self._rows, self._prompt_ids, turns, strict=True)
        self._tokens_so_far = {row: [*prompt, *turn] for row, prompt, turn in episodes}
        self._turn += 1
        return TurnResult(turns, logps, None)

    def _match_rows(self, prompt_ids: Sequence[list[int]]) -> list[int]:
        """Find the episode that each prompt continues. TRL keeps the episodes in order, and omits finished ones."""
        candidates = iter(self._tokens_so_far.items())
        return [next(row for row, tokens in candidates if prompt[: len(tokens)] == tokens) for prompt in prompt_ids]


# Sampling turns with the group sampler


class TurnSampler:
    """Puts a sampler in the place of the model's `generate`, in the turns of one call of TRL's generation.

    The turns share one KV cache and one gathered copy of sharded weights, so the weights must not change during the
    call. Both are freed after the last turn, since a reward model may need the room.

    The sampler reads only text. From the first turn in which any rank has an image, all ranks use `generate`. It runs
    on the gathered weights too, since sharded vision layers would wait for a rank that has no image.

    Args:
        temperatures: A temperature for each row, or None for the run's. Only a single turn may have these.
    """

    def __init__(self, trainer: Any, log: TrlLog, sampler: Sampler, temperatures: Sequence[float | None] = ()) -> None:
        self._trainer, self._log, self._sampler, self._temperatures = trainer, log, sampler, temperatures
        self._model, self._ranks = trainer.accelerator.unwrap_model(trainer.model), Ranks(trainer.accelerator)
        self._gathered_weights: ExitStack | None = None
        self._uses_generate = False
        self._prompt_lengths: dict[bytes, int] = {}
        """The length of each episode's prompt, by the prompt's ids. It is empty during the first turn."""

    @contextmanager
    def sample_turn(self, prompt_ids: list[list[int]], has_images: bool) -> Iterator[None]:
        """Make the sampler the model's `generate` for one of TRL's turns, if it can sample that turn.

        Every rank must call this or `join_turn`. Between the turns a tool finds the model's own `generate`.
        """
        self._start_turn(has_images)
        is_later_turn, has_tools = bool(self._prompt_lengths), bool(self._trainer.tools)
        with ExitStack() as stack:
            if self._gathered_weights is not None and not is_later_turn:  # the tool loop propagates its own errors
                stack.enter_context(self._ranks.propagate_errors())
            if not self._uses_generate:
                budgets = [self._remaining_tokens(ids) for ids in prompt_ids] if is_later_turn else None
                sample = partial(self._sampler, budgets=budgets, keep_cache=has_tools, temperatures=self._temperatures)
                stack.enter_context(patch_attributes(self._model, generate=sample))
            yield
        if not has_tools:
            self.release()

    def join_turn(self) -> bool:
        """Take part in a turn for which this rank has no rows. Return whether the ranks have whole weights in it."""
        self._start_turn(has_images=False)
        if not self._uses_generate:
            self._sampler.generate_dummy()
        return self._gathered_weights is not None

    @contextmanager
    def later_turns(self, prompt_ids: Sequence[Sequence[int]]) -> Iterator[None]:
        """Wrap TRL's tool loop for these prompts, and any turns that this rank joins after it."""
        with patch_attributes(self, _prompt_lengths={_as_bytes(ids): len(ids) for ids in prompt_ids}):
            yield
        self.release()

    def release(self) -> None:
        """Free the KV cache and the gathered weights."""
        self._sampler.release()
        if self._gathered_weights is not None:
            self._gathered_weights.close()
            self._gathered_weights = None

    def _start_turn(self, has_images: bool) -> None:
        """Gather the weights unless they are whole, and agree with the other ranks on what samples this turn."""
        if self._gathered_weights is None and has_room_for_weights(self._trainer):
            self._gathered_weights = ExitStack()
            self._gathered_weights.enter_context(gather_weights(self._trainer))
        if self._gathered_weights is None:
            self._log.warn_once(
                "no room for whole weights",
                "The whole weights do not fit into a device's free memory at the moment. Whenever that is so, the "
                "model's slower `generate` samples in place of group_sampler.",
            )
        self._uses_generate |= self._gathered_weights is None or any(self._ranks.gather([has_images]))
        if self._uses_generate:
            self._sampler.release()

    def _remaining_tokens(self, context: list[int]) -> int:
        """Return the most tokens that TRL would keep of the turn after this context, but at least one.

        If several of the prompts are prefixes of the context, the longest is assumed. It leaves the most tokens, so no
        turn is cut too soon.
        """
        context_bytes = _as_bytes(context)
        lengths = [length for prompt, length in self._prompt_lengths.items() if context_bytes.startswith(prompt)]
        used = len(context) - max(lengths, default=len(context))
        return max(int(self._trainer.max_completion_length) - used, 1)


def _as_bytes(ids: Sequence[int]) -> bytes:
    return array("q", ids).tobytes()
