"""The sampler of the `group_sampler` fast path, which replaces `model.generate`.

It runs the policy's own layers on a paged KV cache, and records log-probs and entropy as it samples. It samples from
the same distribution as `generate` without dropout, but a given seed does not produce the same tokens.

Generation proceeds in chunks of decoding steps, and the host waits for the device only once in each:

    scheduler.py    chooses the chunk's sequences, and their pages
    prefill.py      puts the contexts of those that start into the cache (kv_cache.py)
    decoding.py     runs each step; on a GPU, as one CUDA graph (graphs.py)
    scheduler.py    reads the tokens, and frees the pages of the sequences that have ended

A *sequence* is a prompt with its completion so far. Its *row* is the index of its prompt in the call, and while it runs
it has a *slot* in the step's batch. A *page* of the cache holds one token, not a block of them as in vLLM.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trl_ext.api.episodes import Ids
from trl_ext.api.types import LogProbs
from trl_ext.errors import UsageError
from trl_ext.fast.decoding import MAX_CHUNK_STEPS, DecodingBuffers, DecodingStep, TokenChoice
from trl_ext.fast.graphs import CapturedSteps
from trl_ext.fast.kv_cache import KVCache, RecurrentStates, is_hybrid
from trl_ext.fast.prefill import discover_cache, prefill
from trl_ext.fast.routing import route_attention
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.fast.sampling_weights import SamplingWeights
from trl_ext.fast.scheduler import Chunk, Scheduler
from trl_ext.kernels.ops import keyed_uniform_at
from trl_ext.utils.devices import free_memory

BATCH_SIZES = (16, 64, 128, 256, 512)
"""A step is captured for each of these numbers of sequences. No more than the last run at once, on any device."""
_CACHE_SHARE = 0.8
"""The largest share of the free memory that the KV cache may take."""
_PREFILL_BYTES = 2 * 2**30
"""The memory that is left for a prefill pass, unless that is more than half of the free memory."""
_STATES_SHARE = 0.4
"""The largest share of the free memory that a hybrid model's recurrent states may take."""
_FIRST_CHUNK_STEPS = 16
"""The steps that a GPU runs before the host first looks at the tokens."""
# cuDNN is left out. It builds and keeps a graph for each shape, and nearly every eager call has a new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Sampler:
    """Samples from one model, whose weights must be whole. It keeps its graphs between calls, and frees its cache.

    Args:
        max_pages: The most tokens in the KV cache. By default, as many as the free memory holds.
        use_graphs: Whether to capture the decoding steps, where the device allows that.
    """

    def __init__(self, model: Any, max_pages: int | None = None, use_graphs: bool = True) -> None:
        self._model, self._max_pages, self._use_graphs = model, max_pages, use_graphs
        self._weights = SamplingWeights(model)
        self._buffers: DecodingBuffers | None = None
        self._cache = KVCache()
        self._states: RecurrentStates | None = None
        self._precision: Hashable = None
        """What the dtypes of the cache and the states depend on."""
        self._previous: Scheduler | None = None
        """The scheduler of the latest call, while its sequences are in the cache."""

    @cached_property
    def graphs(self) -> CapturedSteps:
        """The captured steps. They are set up on first use, as the model may reach its device only when it trains."""
        return CapturedSteps(self._model, self._use_graphs)

    def describe(self) -> str:
        return f"group_sampler runs its steps {self.graphs.describe()}"

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Ids],
        settings: SamplingSettings,
        key: int,
        first_row: int = 0,
        budgets: Sequence[int] | None = None,
        temperatures: Sequence[float] = (),
        keep_cache: bool = False,
        should_stop: Callable[[Scheduler], bool] = lambda _: False,
    ) -> list[tuple[Ids, LogProbs]]:
        """Sample one completion for each prompt.

        Args:
            key: The random key. The noise for a token depends only on this key, the prompt's number and the token's
                index in the completion, so it does not depend on how prompts are batched.
            first_row: The number of the first prompt. The other prompts are numbered consecutively.
            budgets: A limit on each prompt's new tokens, besides `settings.max_new_tokens`. Each is at least 1.
            temperatures: If given, the temperature at which each prompt is sampled, with 0 for greedy decoding.
            keep_cache: Whether this is a turn of episodes. It then reuses the cache of the turn before, and leaves its
                own for the next. Call `release` after the last turn, and before the weights or adapters change.
            should_stop: Is asked after each chunk. If it returns True, the completions are returned as they are.

        Returns:
            For each prompt, the completion's ids, and their log-probs and entropy. These are computed at
            `settings.temperature`, before top-k, top-p and min-p.

        Raises:
            UsageError: If a prompt is empty.
            RuntimeError: If the model's logits are not finite.
        """
        if not all(prompts):
            raise UsageError("A prompt has no tokens, so nothing can be sampled after it. Give it some text.")
        limits = np.minimum(budgets or [settings.max_new_tokens] * len(prompts), settings.max_new_tokens).tolist()
        row_temperatures = np.array([0] * len(prompts) if settings.greedy else temperatures, dtype=np.float32)
        keep_cache = keep_cache and not is_hybrid(self._model.config)  # its prefill starts from the beginning anyway
        if not keep_cache:
            self.release()
        try:
            with route_attention(self._model), self._weights.use(), sdpa_kernel(_ATTENTION_BACKENDS):
                self._find_shapes()
                scheduler = Scheduler(prompts, limits, settings.stop_ids, self._previous, keep_cache)
                records = self._decode(scheduler, limits, settings, key, first_row, row_temperatures, should_stop)
        except BaseException:
            self.release()
            raise
        self._previous = scheduler
        if not keep_cache:
            self.release()
        samples = []
        for row, ids in enumerate(scheduler.completions()):
            # `generate` raises here too. Sampling by inverse CDF would silently return arbitrary tokens.
            if not np.isfinite(values := records[:, row, : len(ids)]).all():
                raise RuntimeError(
                    "The model's logits are not finite, so training has diverged. Lower the learning rate."
                )
            samples.append((ids, LogProbs(*map(tuple, values.tolist()))))
        return samples

    def release(self) -> None:
        """Free the KV cache, and any recurrent states."""
        self._previous = None
        if self._cache.num_pages:
            self._cache.resize(0)
        if self._states is not None:
            self._states.resize(0)

    def list_batch_sizes(self, num_prompts: int) -> list[int]:
        """Return the batch sizes of a call on this many prompts. The last is the most sequences that run at once."""
        num_too_small = bisect_left(BATCH_SIZES, num_prompts)
        sizes = list(BATCH_SIZES[: num_too_small + 1])
        if self._states is not None:
            room = _STATES_SHARE * free_memory(self._model.device)
            sizes = [size for size in sizes if size * self._states.bytes_per_row <= room] or sizes[:1]
        return sizes if self.graphs.is_on else [min(sizes[-1], num_prompts)]

    def _find_shapes(self) -> None:
        """Learn the shapes and dtypes of the cache from a pass on one token, unless they are known."""
        device = self._model.device
        precision = device, self._model.dtype, torch.is_autocast_enabled(device.type)
        if precision != self._precision:
            self.release()
            self._cache, self._states = discover_cache(self._model)
            self._precision, self._buffers = precision, None

    def _decode(
        self,
        scheduler: Scheduler,
        limits: list[int],
        settings: SamplingSettings,
        key: int,
        first_row: int,
        temperatures: NDArray[np.float32],
        should_stop: Callable[[Scheduler], bool],
    ) -> NDArray[np.float32]:
        """Run chunks until every sequence has ended. Return `(2, prompts, T)` log-probs and entropy."""
        has_temperatures = len(temperatures) > 0
        filters = settings.top_k, settings.top_p, settings.min_p
        choice = TokenChoice(
            settings.stop_ids, settings.temperature, *filters, has_temperatures, settings.suppressed_ids
        )
        sizes = self.list_batch_sizes(len(limits))
        buffers = self._prepare_slots(sizes[-1], scheduler.max_length, choice)
        make_step = partial(DecodingStep, self._model, self._cache, self._states, buffers, choice)
        tensors = [buffers.table, *self._cache.addresses(), *(self._states.tensors if self._states else ())]
        self.graphs.prepare({(choice, size): make_step(size, buffers.width) for size in sizes[::-1]}, tensors)
        max_pages = self._max_pages or self._count_pages_that_fit()
        largest_cache = 1 + min(max_pages, scheduler.most_pages())  # page 0 is not handed out
        records = np.zeros((2, len(limits), max(limits) + MAX_CHUNK_STEPS), dtype=np.float32)
        steps_so_far = 0
        while not scheduler.is_done:
            chunk = scheduler.plan(_count_chunk_steps(buffers.device, steps_so_far), max_pages, sizes[-1])
            if (needed := scheduler.pool.size) > self._cache.num_pages:
                with_room_to_grow = min(2 * needed, largest_cache)
                self._cache.resize(max(needed, with_room_to_grow))
            if self._states is not None:
                self._states.arrange(chunk.rows.tolist(), [start.row for start in chunk.starts])
            prefill(self._model, self._cache, self._states, chunk.starts)
            noise = _draw_noise(chunk, key, first_row)
            buffers.load(chunk, noise, temperatures[chunk.rows] if has_temperatures else None)
            size = next(size for size in sizes if size >= len(chunk.rows))
            step = self.graphs.get((choice, size)) or make_step(*chunk.table.shape)
            for _ in range(chunk.num_steps):
                step()
            results = buffers.read(chunk)
            scheduler.record(results[0].astype(np.int64))
            records[:, chunk.rows[:, None], chunk.num_sampled[:, None] + np.arange(chunk.num_steps)] = results[1:]
            steps_so_far += chunk.num_steps
            if should_stop(scheduler):
                break
        return records

    def _prepare_slots(self, num_slots: int, max_length: int, choice: TokenChoice) -> DecodingBuffers:
        """Return buffers with this many idle slots. They are replaced only when too small, since graphs use them."""
        buffers = self._buffers
        if buffers is None or buffers.num_slots < num_slots or buffers.width < max_length:
            least = (0, 0) if buffers is None else (buffers.num_slots, buffers.width)
            width = 2 ** (max_length - 1).bit_length()
            buffers = self._buffers = DecodingBuffers(
                max(num_slots, least[0]), max(width, least[1]), self._model.device
            )
        buffers.clear()
        buffers.add_token_sets(choice)
        if self._states is not None:
            self._states.resize(num_slots)
        if not self._cache.num_pages:
            self._cache.resize(1)  # page 0, to which an idle slot may write
        return buffers

    def _count_pages_that_fit(self) -> int:
        """Return the largest size for the cache, which may hold the pages of earlier turns already."""
        room = free_memory(self._model.device) + self._cache.num_pages * self._cache.bytes_per_page
        cache_bytes = min(_CACHE_SHARE * room, max(room - _PREFILL_BYTES, room / 2))
        return int(cache_bytes / self._cache.bytes_per_page)


def _count_chunk_steps(device: torch.device, steps_so_far: int) -> int:
    """Return how many steps to run before the host looks at the tokens again.

    A GPU is idle while the host does that. But a sequence that has ended holds its slot and its pages until then, so
    the first chunks are short. On a CPU, a wasted token costs more than a look.
    """
    return 1 if device.type == "cpu" else min(_FIRST_CHUNK_STEPS + steps_so_far, MAX_CHUNK_STEPS)


def _draw_noise(chunk: Chunk, key: int, first_row: int) -> Tensor:
    """Return two uniform random numbers for each of the chunk's tokens, as `(B, steps, 2)` on the CPU."""
    columns = 2 * chunk.num_sampled[:, None] + np.arange(2 * chunk.num_steps)
    noise = keyed_uniform_at(key, torch.from_numpy(chunk.rows + first_row), torch.from_numpy(columns))
    return noise.view(len(chunk.rows), -1, 2)
