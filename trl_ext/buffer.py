"""The bounded store that plugins keep rollouts in."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Annotated

from pydantic import BeforeValidator, Field

from trl_ext import buffer_earlier_runs as earlier_runs
from trl_ext.api.run import Run
from trl_ext.api.types import Rollout
from trl_ext.errors import UsageError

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
        earlier_runs.find_earlier_checkpoint(str(source))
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
        rows = run.once(
            lambda: [row for source in sources for row in earlier_runs.read_earlier_rollouts(source, vocabulary)]
        )
        suitable, left_out = earlier_runs.match_to_prompts(rows, run)
        fitting = Buffer(self._max_tokens, self._per_key, suitable)  # so that no row is scored in vain
        left_out["for which the buffer has no room"] = _count(suitable) - _count(fitting)
        for group in run.score([run.group(prompt_id, queue) for prompt_id, queue in fitting.items()]):
            self.add(group.prompt_id, [row for row in group.rollouts if row.reward is not None])
        left_out["that no reward could score"] = _count(fitting) - _count(self)

        where = ", ".join(str(earlier_runs.find_earlier_checkpoint(source)) for source in sources)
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
