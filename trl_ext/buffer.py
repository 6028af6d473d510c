"""Reads the rollouts that an earlier run's plugins kept in a checkpoint, and fits them to this run's prompts.

The bounded store that plugins keep rollouts in.
"""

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

_STATE, _TOKENIZER = "trl_ext/state.json", "tokenizer.json"
_FILES = (_STATE, "trl_ext/state.safetensors", _TOKENIZER)


def find_earlier_checkpoint(source: str) -> Path:
    """The checkpoint that `source` names, or else the newest finished one of the run that it names."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"{source} is no folder. Name an earlier run's output_dir, or one of its checkpoints. "
            "A file from `trl-ext collect` is a dataset, for a plugin that trains on solutions."
        )
    for candidate in (folder, *manifest.list_checkpoints(folder)):
        if (candidate / _STATE).is_file() and (candidate == folder or (candidate / manifest.MANIFEST_NAME).is_file()):
            return candidate
    raise UsageError(
        f"{source} holds no checkpoint of trl-ext, and only checkpoints hold rollouts. Name a run that saved one."
    )


def read_earlier_rollouts(source: str, vocabulary: Mapping[str, int]) -> list[Rollout]:
    """Every scored sample of the policy that any plugin has in the checkpoint, once each, from the oldest."""
    from trl_ext.checkpoint.state import read_plugin_states  # here, so that listing plugins need not load torch

    folder = find_earlier_checkpoint(source)
    if fault := manifest.verify_files(folder, lambda name: name in _FILES):
        raise UsageError(f"The rollouts in {folder} cannot be read: {fault}. Name another of its run's checkpoints.")
    _check_vocabulary(folder, vocabulary)
    found: dict[tuple[Any, ...], Rollout] = {}
    for row in _rollouts_in(read_plugin_states(folder)):
        key = row.prompt_ids, row.completion_ids, row.step, row.id
        is_news = key not in found or get_packed_field(row, "behaviour_logps") is not None
        if row.fresh and row.rewards and is_news:
            found[key] = row
    if not found:
        raise UsageError(
            f"{folder} holds no rollouts, since its run had no plugin that stores them. "
            "To learn from that run's model, use `trl-ext collect`."
        )
    return sorted(found.values(), key=lambda row: row.step)


def _check_vocabulary(folder: Path, vocabulary: Mapping[str, int]) -> None:
    """Each of the earlier run's tokens must have the same id now. Tokens that have been added since do no harm."""
    from tokenizers import Tokenizer

    try:
        earlier = Tokenizer.from_file(str(folder / _TOKENIZER)).get_vocab()
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(
            f"{folder / _TOKENIZER} cannot be read ({error}), so the vocabulary of its rollouts is unknown. "
            "Copy that run's tokenizer there."
        ) from error
    if moved := [token for token, number in earlier.items() if vocabulary.get(token) != number]:
        example = min(moved, key=earlier.__getitem__)
        raise UsageError(
            f"{folder} has another vocabulary: {len(moved):,} of its tokens, such as {example!r}, do not have the same "
            "id in this run. Name a run with this model's tokenizer, or pass on texts with `trl-ext collect`."
        )


def _rollouts_in(state: Any) -> Iterator[Rollout]:
    if isinstance(state, Rollout):
        yield state
    elif isinstance(state, Group):
        yield from (*state.drawn, *state.rollouts)
    elif isinstance(state, dict | list | tuple | deque):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _rollouts_in(item)


def match_to_prompts(rows: Sequence[Rollout], run: Run) -> tuple[dict[int, list[Rollout]], Counter[str]]:
    """The rows that suit this run, under the id of each prompt with the same tokens; and the others, by reason."""
    places: dict[tuple[int, ...], list[int]] = {row.prompt_ids: [] for row in rows if not _has_images(row)}
    for prompt_id in range(run.dataset_size if places else 0):
        prompt_ids = tuple(run.tokenize(run.group(prompt_id).prompt))
        if prompt_ids in places:
            places[prompt_ids].append(prompt_id)

    kept: dict[int, list[Rollout]] = {}
    left_out = Counter[str]()
    for row in rows:
        if reason := _why_unfit(row, places.get(row.prompt_ids, []), run):
            left_out[reason] += 1
            continue
        for prompt_id in places[row.prompt_ids]:
            kept.setdefault(prompt_id, []).append(_as_drawn(row, run))
    return kept, left_out


def _has_images(row: Rollout) -> bool:
    return bool(row.images or (row.episode is not None and row.episode.images))


def _why_unfit(row: Rollout, prompt_ids: Sequence[int], run: Run) -> str | None:
    if _has_images(row):
        return "with images, which cannot be recognised in another dataset"
    if not prompt_ids:
        return "whose prompt is not in the training set, with this system prompt and chat template"
    if row.length > (run.args.max_completion_length or math.inf):
        return "longer than max_completion_length"
    if row.episode is not None and len(prompt_ids) > 1:
        return "episodes whose prompt several tasks share"
    if row.episode is not None and not _has_these_rewards(row, run.reward_weights):
        return "episodes that were scored with other reward_funcs or reward_weights"
    return None


def _has_these_rewards(row: Rollout, weights: Mapping[str, float]) -> bool:
    if row.rewards.keys() != weights.keys() or row.reward is None:
        return False
    total = sum(weights[name] * (score or 0.0) for name, score in row.rewards.items())
    return math.isclose(total, row.reward, rel_tol=1e-6, abs_tol=1e-9)


def _as_drawn(row: Rollout, run: Run) -> Rollout:
    """The row without anything that plugins gave it, from before step 0. Only an episode keeps its scores."""
    is_masked = run.args.mask_truncated_completions and not row.finished
    plain = Rollout(
        row.prompt_ids,
        row.completion_ids,
        row.text,
        finished=row.finished,
        mask=(False,) * len(row.completion_ids) if is_masked else (),
        step=-1,
        behaviour_logps=get_packed_field(row, "behaviour_logps"),
        episode=row.episode,
    )
    return plain if row.episode is None else plain.replace(rewards=row.rewards, reward=row.reward, correct=row.correct)


BufferSize = Annotated[
    int,
    Field(
        ge=1,
        le=10**9,
        description="The size of the buffer, prompts included. A token takes up to 80 bytes on each rank.",
    ),
]
"""The type of a plugin's `max_buffer_tokens` option."""


def _with_checkpoints(sources: object) -> object:
    """One folder stands for a list of one. Each must hold a checkpoint."""
    listed = [sources] if isinstance(sources, str | PathLike) else sources
    if not isinstance(listed, list | tuple):
        return sources
    for source in listed:
        find_earlier_checkpoint(str(source))
    return tuple(map(str, listed))


EarlierRuns = Annotated[
    tuple[str, ...],
    BeforeValidator(_with_checkpoints, json_schema_input_type=str | tuple[str, ...]),
    Field(description="Earlier runs, or checkpoints of theirs, whose stored rollouts the buffer starts with."),
]
"""The type of a plugin's `earlier_runs` option, for `Buffer.fill_from`."""

_BYTES_OF_A_TOKEN = 80


class Buffer(Mapping[int, list[Rollout]]):
    """A first-in-first-out queue for each key, such as a prompt id. Past `max_tokens`, the stalest keys are evicted.

    Save it as `dict(buffer)`, and pass that back as `state`.
    """

    def __init__(
        self, max_tokens: int, per_key: int | None = None, state: Mapping[int, Sequence[Rollout]] | None = None
    ) -> None:
        self._max_tokens, self._per_key = max_tokens, per_key
        self._queues: OrderedDict[int, list[Rollout]] = OrderedDict()
        self.tokens = 0
        self._evicted = 0
        for key, rollouts in (state or {}).items():
            self.add(key, rollouts)

    def add(self, key: int, rollouts: Sequence[Rollout]) -> None:
        """Append rollouts to a key's queue, which makes that key the freshest."""
        fitting = [rollout for rollout in rollouts if _tokens([rollout]) <= self._max_tokens]
        self._evicted += len(rollouts) - len(fitting)
        if not fitting:
            return
        queue = self.remove(key) + fitting
        if self._per_key:
            queue = queue[-self._per_key :]
        size = _tokens(queue)
        while size > self._max_tokens:
            size -= _tokens([queue.pop(0)])
            self._evicted += 1
        self._queues[key] = queue
        self.tokens += size
        while self.tokens > self._max_tokens:
            stalest = next(iter(self._queues))
            self._evicted += len(self.remove(stalest))

    def remove(self, key: int) -> list[Rollout]:
        """Take a key's rollouts out, if it has any."""
        queue = self._queues.pop(key, [])
        self.tokens -= _tokens(queue)
        return queue

    def fill_from(self, sources: Sequence[str], run: Run) -> None:
        """At the start of a new run, add the rollouts in earlier runs' checkpoints, each under its prompt's id.

        Later, and on a resume, it does nothing, so call it in `filter_prompts`. Prompts are matched by their tokens,
        and another vocabulary is refused. Rows are scored afresh, except episodes. The user is told what was loaded.
        """
        if self or run.step:
            return
        vocabulary = run.vocabulary
        rows = run.once(lambda: [row for source in sources for row in read_earlier_rollouts(source, vocabulary)])
        suitable, left_out = match_to_prompts(rows, run)
        fitting = Buffer(self._max_tokens, self._per_key, suitable)  # so that no row is scored in vain
        left_out["for which the buffer has no room"] = _count(suitable) - _count(fitting)
        for group in run.score([run.group(prompt_id, queue) for prompt_id, queue in fitting.items()]):
            self.add(group.prompt_id, [row for row in group.rollouts if row.reward is not None])
        left_out["that no reward could score"] = _count(fitting) - _count(self)

        where = ", ".join(str(find_earlier_checkpoint(source)) for source in sources)
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in left_out.items() if count)
        if not self:
            raise UsageError(f"no rollout in {where} suits this run. There are {reasons}. Change earlier_runs.")
        loaded = f"loaded {_count(self):,} rollouts of {len(self):,} prompts from {where}."
        run.warn(f"{loaded} Left out: {reasons}." if reasons else loaded)
        run.log("rows_loaded", _count(self), total=True)

    def report(self, run: Run) -> None:
        """Log `buffer_tokens`, and `rows_evicted` since the last report."""
        run.log("buffer_tokens", self.tokens)
        run.log("rows_evicted", self._evicted)
        if self._evicted:
            run.warn(f"the buffer is full at max_buffer_tokens={self._max_tokens}, so the stalest rollouts are lost.")
            run.explain_idle("rollouts were evicted before they could be used; raise max_buffer_tokens")
        self._evicted = 0

    def __getitem__(self, key: int) -> list[Rollout]:
        return self._queues[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._queues)

    def __len__(self) -> int:
        return len(self._queues)


def _count(queues: Mapping[int, Sequence[Rollout]]) -> int:
    return sum(map(len, queues.values()))


def _tokens(rollouts: Sequence[Rollout]) -> int:
    """What the rows take up. Images that the training set does not hold count by their bytes."""
    total = 0
    for row in rollouts:
        images, prompts = row.images, [row.prompt_ids, row.context_ids or ()]
        if row.episode is not None:
            images, prompts = images + row.episode.images, [*prompts, *(row.episode.prompts or ())]
        total += len(row.completion_ids) + sum(map(len, prompts))
        total += sum(len(image) for image in images if isinstance(image, bytes)) // _BYTES_OF_A_TOKEN
    return total
