"""Has a sampler draw TRL's turns: with one cache for all of an episode's turns, and a budget for each row."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from trl_ext.backend.records import Sampler
from trl_ext.fast.kv_cache import KVCache
from trl_ext.utils.patching import patch_attributes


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
