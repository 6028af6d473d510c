"""The bounded store that plugins keep rollouts in."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

from pydantic import Field

from trl_ext.run import Run
from trl_ext.types import Rollout

BufferSize = Annotated[
    int,
    Field(
        ge=1,
        le=10**9,
        description="The size of the buffer, prompts included. A token takes up to 80 bytes on each rank.",
    ),
]
"""The type of a plugin's `max_buffer_tokens` option."""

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


def _tokens(rollouts: Sequence[Rollout]) -> int:
    """What the rows take up. Images that the training set does not hold count by their bytes."""
    total = 0
    for row in rollouts:
        images, prompts = row.images, [row.prompt_ids]
        if row.episode is not None:
            images, prompts = images + row.episode.images, [*prompts, *(row.episode.prompts or ())]
        total += len(row.completion_ids) + sum(map(len, prompts))
        total += sum(len(image) for image in images if isinstance(image, bytes)) // _BYTES_OF_A_TOKEN
    return total
