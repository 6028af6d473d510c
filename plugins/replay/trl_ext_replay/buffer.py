"""A bounded store of rollouts, by prompt."""

from collections import OrderedDict
from collections.abc import Sequence

from trl_ext import Rollout


class Buffer:
    """One first-in-first-out queue for each prompt. Past `max_tokens`, the prompts stored longest ago are evicted."""

    def __init__(self, per_prompt: int, max_tokens: int) -> None:
        self._per_prompt, self._max_tokens = per_prompt, max_tokens
        self.queues: OrderedDict[int, list[Rollout]] = OrderedDict()
        self.tokens = 0

    def add(self, prompt_id: int, rollouts: Sequence[Rollout]) -> int:
        """Store the rollouts, and return how many rows the token limit evicted."""
        before = self.queues.pop(prompt_id, [])
        self.queues[prompt_id] = [*before, *rollouts][-self._per_prompt :]
        self.tokens += _tokens(self.queues[prompt_id]) - _tokens(before)
        evicted = 0
        while self.tokens > self._max_tokens:
            _, queue = self.queues.popitem(last=False)
            self.tokens -= _tokens(queue)
            evicted += len(queue)
        return evicted


def _tokens(rollouts: Sequence[Rollout]) -> int:
    return sum(len(rollout.prompt_ids) + len(rollout.completion_ids) for rollout in rollouts)
