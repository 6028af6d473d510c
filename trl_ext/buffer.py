"""`Buffer`, a size-limited store of rollouts, and the code that fills it from an earlier run's checkpoint."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trl_ext.api.run import Run
from trl_ext.api.types import Group, Rollout
from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.utils.packed import get_packed_field

_STATE_FILE, _TOKENIZER_FILE = "trl_ext/state.json", "tokenizer.json"
_FILES_TO_VERIFY = (_STATE_FILE, "trl_ext/state.safetensors", _TOKENIZER_FILE)


_BYTES_PER_TOKEN = 80
"""The most memory that a stored token takes. It converts an image's size to tokens."""


class Buffer(Mapping[int, list[Rollout]]):
    """A store of rollouts with a limit on its size. It maps each key, such as a prompt id, to a FIFO queue.

    When it is full, it evicts the keys that were least recently added to.

    Args:
        max_tokens: The most tokens to store, including prompts.
        per_key: The most rollouts to keep for one key. By default there is no limit.
        state: The contents to start with. Save a buffer as `dict(buffer)`, and pass that here to restore it.
    """

    def __init__(
        self, max_tokens: int, per_key: int | None = None, state: Mapping[int, Sequence[Rollout]] | None = None
    ) -> None:
        self._max_tokens, self._per_key = max_tokens, per_key
        self._queues: OrderedDict[int, list[Rollout]] = OrderedDict()
        self.tokens = 0
        """The number of tokens that are stored."""
        self._evicted = 0
        for key, rollouts in (state or {}).items():
            self.add(key, rollouts)

    def add(self, key: int, rollouts: Sequence[Rollout]) -> None:
        """Append rollouts to a key's queue, and make that key the last to be evicted."""
        fitting = [rollout for rollout in rollouts if _count_tokens([rollout]) <= self._max_tokens]
        self._evicted += len(rollouts) - len(fitting)
        if not fitting:
            return
        queue = self.remove(key) + fitting
        if self._per_key:
            queue = queue[-self._per_key :]
        size = _count_tokens(queue)
        while size > self._max_tokens:
            size -= _count_tokens([queue.pop(0)])
            self._evicted += 1
        self._queues[key] = queue
        self.tokens += size
        while self.tokens > self._max_tokens:
            oldest_key = next(iter(self._queues))
            self._evicted += len(self.remove(oldest_key))

    def remove(self, key: int) -> list[Rollout]:
        """Remove a key and return its rollouts, or an empty list if it has none."""
        queue = self._queues.pop(key, [])
        self.tokens -= _count_tokens(queue)
        return queue

    def fill_from(self, sources: Sequence[str], run: Run) -> None:
        """Load the rollouts that earlier runs saved in their checkpoints, keyed by this run's prompt ids.

        It acts only at the start of a new run, so you can call it on every `filter_prompts`. Prompts are matched by
        their tokens, and a run with a different vocabulary is refused. Rollouts are scored again, except for episodes.
        The user is told what was loaded.
        """
        if self or run.step:
            return
        vocabulary = run.vocabulary
        rollouts = run.once(
            lambda: [rollout for source in sources for rollout in read_earlier_rollouts(source, vocabulary)]
        )
        suitable, left_out = match_to_prompts(rollouts, run)
        fitting = Buffer(self._max_tokens, self._per_key, suitable)  # to avoid scoring rollouts that will not fit
        left_out["for which the buffer has no room"] = _count_rollouts(suitable) - _count_rollouts(fitting)
        for group in run.score([run.group(prompt_id, queue) for prompt_id, queue in fitting.items()]):
            self.add(group.prompt_id, [rollout for rollout in group.rollouts if rollout.reward is not None])
        left_out["that no reward could score"] = _count_rollouts(fitting) - _count_rollouts(self)

        where = ", ".join(str(find_earlier_checkpoint(source)) for source in sources)
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in left_out.items() if count)
        if not self:
            raise UsageError(f"no rollout in {where} suits this run. There are {reasons}. Change earlier_runs.")
        loaded = f"loaded {_count_rollouts(self):,} rollouts of {len(self):,} prompts from {where}."
        run.warn(f"{loaded} Left out: {reasons}." if reasons else loaded)
        run.log("rows_loaded", _count_rollouts(self), total=True)

    def report(self, run: Run) -> None:
        """Log the metrics `buffer_tokens` and `rows_evicted` (since the last report), and warn about evictions."""
        run.log("buffer_tokens", self.tokens)
        run.log("rows_evicted", self._evicted)
        if self._evicted:
            run.warn(f"the buffer is full at max_buffer_tokens={self._max_tokens}, so the oldest rollouts are lost.")
            run.explain_idle("rollouts were evicted before they could be used; raise max_buffer_tokens")
        self._evicted = 0

    def __getitem__(self, key: int) -> list[Rollout]:
        return self._queues[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._queues)

    def __len__(self) -> int:
        return len(self._queues)


def _count_rollouts(queues: Mapping[int, Sequence[Rollout]]) -> int:
    """Return the total number of rollouts in the queues."""
    return sum(map(len, queues.values()))


def _count_tokens(rollouts: Sequence[Rollout]) -> int:
    """Return the rollouts' size in tokens. Images that are stored in a rollout count by their size in bytes."""
    total = 0
    for rollout in rollouts:
        images, prompts = rollout.images, [rollout.prompt_ids, rollout.context_ids or ()]
        if rollout.episode is not None:
            images, prompts = images + rollout.episode.images, [*prompts, *(rollout.episode.prompts or ())]
        total += len(rollout.completion_ids) + sum(map(len, prompts))
        total += sum(len(image) for image in images if isinstance(image, bytes)) // _BYTES_PER_TOKEN
    return total


BufferSize = Annotated[
    int,
    Field(
        ge=1,
        le=10**9,
        description="The buffer's size in tokens, including prompts. A token takes up to 80 bytes on each rank.",
    ),
]
"""The type annotation for a plugin's `max_buffer_tokens` option."""


def _validate_earlier_runs(sources: object) -> object:
    """Check that each folder has a checkpoint, and return the folders as a tuple. A single folder is accepted too."""
    listed = [sources] if isinstance(sources, str | PathLike) else sources
    if not isinstance(listed, list | tuple):
        return sources
    for source in listed:
        find_earlier_checkpoint(str(source))
    return tuple(map(str, listed))


EarlierRuns = Annotated[
    tuple[str, ...],
    BeforeValidator(_validate_earlier_runs, json_schema_input_type=str | tuple[str, ...]),
    Field(description="Earlier runs or checkpoints whose stored rollouts are loaded into the buffer at the start."),
]
"""The type annotation for a plugin's `earlier_runs` option. Pass its value to `Buffer.fill_from`."""


# Reading the rollouts of an earlier run


def find_earlier_checkpoint(source: str) -> Path:
    """Return `source` if it is a checkpoint, or else the newest complete checkpoint in the run folder `source`."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"{source} is not a folder. Name an earlier run's output_dir, or one of its checkpoints. "
            "A file from `trl-ext collect` is a dataset: use it with a plugin that trains on solutions."
        )
    for candidate in (folder, *manifest.list_checkpoints(folder)):
        if (candidate / _STATE_FILE).is_file() and (
            candidate == folder or (candidate / manifest.MANIFEST_NAME).is_file()
        ):
            return candidate
    raise UsageError(
        f"{source} holds no trl-ext checkpoint, and only checkpoints hold rollouts. Name a run that saved one."
    )


def read_earlier_rollouts(source: str, vocabulary: Mapping[str, int]) -> list[Rollout]:
    """Return the scored policy samples that any plugin saved in a checkpoint, oldest first and without duplicates.

    Args:
        source: A checkpoint, or a run folder.
        vocabulary: The current run's token ids, which must agree with the checkpoint's.
    """
    from trl_ext.checkpoint.state import read_plugin_states  # imported here, because it loads torch

    folder = find_earlier_checkpoint(source)
    if problem := manifest.verify_files(folder, lambda name: name in _FILES_TO_VERIFY):
        raise UsageError(f"The rollouts in {folder} cannot be read: {problem}. Name another of its run's checkpoints.")
    _check_vocabulary(folder, vocabulary)
    found: dict[tuple[Any, ...], Rollout] = {}
    for rollout in _find_rollouts(read_plugin_states(folder)):
        key = rollout.prompt_ids, rollout.completion_ids, rollout.step, rollout.id
        is_preferred = key not in found or get_packed_field(rollout, "behaviour_logps") is not None
        if rollout.fresh and rollout.rewards and is_preferred:
            found[key] = rollout
    if not found:
        raise UsageError(
            f"{folder} holds no rollouts, since its run had no plugin that stores them. "
            "To learn from that run's model, use `trl-ext collect`."
        )
    return sorted(found.values(), key=lambda rollout: rollout.step)


def _check_vocabulary(folder: Path, vocabulary: Mapping[str, int]) -> None:
    """Raise `UsageError` unless each of the earlier run's tokens has the same id now. Added tokens are allowed."""
    from tokenizers import Tokenizer

    try:
        earlier = Tokenizer.from_file(str(folder / _TOKENIZER_FILE)).get_vocab()
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(
            f"{folder / _TOKENIZER_FILE} cannot be read ({error}), so the vocabulary of its rollouts is unknown. "
            "Copy that run's tokenizer there."
        ) from error
    if changed := [token for token, token_id in earlier.items() if vocabulary.get(token) != token_id]:
        example = min(changed, key=earlier.__getitem__)
        raise UsageError(
            f"{folder} has a different vocabulary: {len(changed):,} of its tokens, such as {example!r}, have a "
            "different id in this run. Name a run with this model's tokenizer, or export texts with `trl-ext collect`."
        )


def _find_rollouts(state: Any) -> Iterator[Rollout]:
    """Yield every rollout in a plugin's nested state."""
    if isinstance(state, Rollout):
        yield state
    elif isinstance(state, Group):
        yield from (*state.drawn, *state.rollouts)
    elif isinstance(state, dict | list | tuple | deque):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _find_rollouts(item)


def match_to_prompts(rollouts: Sequence[Rollout], run: Run) -> tuple[dict[int, list[Rollout]], Counter[str]]:
    """Match an earlier run's rollouts to this run's prompts, by their prompt tokens.

    Returns:
        The usable rollouts by prompt id, and the number of unusable ones by reason.
    """
    ids_by_tokens: dict[tuple[int, ...], list[int]] = {
        rollout.prompt_ids: [] for rollout in rollouts if not _has_images(rollout)
    }
    for prompt_id in range(run.dataset_size if ids_by_tokens else 0):
        prompt_tokens = tuple(run.tokenize(run.group(prompt_id).prompt))
        if prompt_tokens in ids_by_tokens:
            ids_by_tokens[prompt_tokens].append(prompt_id)

    usable: dict[int, list[Rollout]] = {}
    left_out = Counter[str]()
    for rollout in rollouts:
        if reason := _why_unusable(rollout, ids_by_tokens.get(rollout.prompt_ids, []), run):
            left_out[reason] += 1
            continue
        for prompt_id in ids_by_tokens[rollout.prompt_ids]:
            usable.setdefault(prompt_id, []).append(_strip_edits(rollout, run))
    return usable, left_out


def _has_images(rollout: Rollout) -> bool:
    """Return whether the rollout's prompt or tool results contain an image."""
    return bool(rollout.images or (rollout.episode is not None and rollout.episode.images))


def _why_unusable(rollout: Rollout, matching_prompts: Sequence[int], run: Run) -> str | None:
    """Return why an earlier run's rollout cannot be used, or None, given the ids of the prompts that it matches."""
    if _has_images(rollout):
        return "with images, which cannot be recognised in another dataset"
    if not matching_prompts:
        return "whose prompt is not in the training set, with this system prompt and chat template"
    if rollout.length > (run.args.max_completion_length or math.inf):
        return "longer than max_completion_length"
    if rollout.episode is not None and len(matching_prompts) > 1:
        return "episodes whose prompt several tasks share"
    if rollout.episode is not None and not _was_scored_with(rollout, run.reward_weights):
        return "episodes that were scored with other reward_funcs or reward_weights"
    return None


def _was_scored_with(rollout: Rollout, weights: Mapping[str, float]) -> bool:
    """Return whether the rollout was scored with these reward functions and weights."""
    if rollout.rewards.keys() != weights.keys() or rollout.reward is None:
        return False
    total = sum(weights[name] * (score or 0.0) for name, score in rollout.rewards.items())
    return math.isclose(total, rollout.reward, rel_tol=1e-6, abs_tol=1e-9)


def _strip_edits(rollout: Rollout, run: Run) -> Rollout:
    """Return the rollout as it was sampled, without plugins' edits, and with -1 as its step.

    Its rewards are cleared so that it is scored again, unless it is an episode, which cannot be rescored.
    """
    is_masked = run.args.mask_truncated_completions and not rollout.finished
    plain = Rollout(
        rollout.prompt_ids,
        rollout.completion_ids,
        rollout.text,
        finished=rollout.finished,
        mask=(False,) * len(rollout.completion_ids) if is_masked else (),
        step=-1,
        behaviour_logps=get_packed_field(rollout, "behaviour_logps"),
        episode=rollout.episode,
    )
    return (
        plain
        if rollout.episode is None
        else plain.replace(rewards=rollout.rewards, reward=rollout.reward, correct=rollout.correct)
    )
