"""The group sampler's decoding step: one token for each running sequence.

The step reads and writes only tensors that stay in their place on the device. It has fixed shapes, never waits for the
device, and takes no Python value that changes from one token to the next. So it can be captured as a CUDA graph.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.fast.kv_cache import DecodingAttention, KVCache, RecurrentStates, cache_arguments
from trl_ext.fast.scheduler import Chunk
from trl_ext.fast.suppression import Draw, draw_without
from trl_ext.kernels.sampling import sample_tokens
from trl_ext.utils.devices import upload

MAX_CHUNK_STEPS = 48
"""The most steps between two waits for the device."""


class TokenChoice(NamedTuple):
    """The settings that a step is built for."""

    stop_ids: frozenset[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    has_row_temperatures: bool
    suppressed_ids: frozenset[int]


class DecodingBuffers:
    """The inputs and outputs of the steps of one chunk. The running sequences fill the first slots.

    Args:
        width: The most tokens that a sequence can have.
    """

    def __init__(self, num_slots: int, width: int, device: torch.device) -> None:
        self.num_slots, self.width, self.device = num_slots, width, device
        self.sequences = torch.zeros(3, num_slots, dtype=torch.int64, device=device)
        """Each slot's last token, its position, and how many tokens it may still get. An idle slot may get none."""
        self.table = torch.zeros(num_slots, width, dtype=torch.int32, device=device)
        self.temperatures = torch.ones(num_slots, device=device)
        self.step = torch.zeros(1, dtype=torch.int64, device=device)
        """The number of the next step in the chunk."""
        self.noise = torch.zeros(MAX_CHUNK_STEPS, num_slots, 2, device=device)
        self.results = torch.zeros(MAX_CHUNK_STEPS, 3, num_slots, device=device)
        """Each step's tokens, log-probs and entropy. float32 holds every token id below 2**24 exactly."""
        self.token_sets: dict[frozenset[int], Tensor] = {}
        """Each set of stop tokens or suppressed tokens that a step may use, in ascending order."""

    def add_token_sets(self, choice: TokenChoice) -> None:
        for ids in {choice.stop_ids, choice.suppressed_ids} - self.token_sets.keys():
            self.token_sets[ids] = upload(torch.tensor(sorted(ids), dtype=torch.int64), self.device)

    def clear(self) -> None:
        """Make every slot idle, and start a new chunk."""
        self.sequences.zero_()
        self.step.zero_()

    def load(self, chunk: Chunk, noise: Tensor, temperatures: NDArray[np.float32] | None) -> None:
        """Send a chunk to the device, with `(B, steps, 2)` uniform random numbers and any `(B,)` temperatures."""
        count, width = chunk.table.shape
        self.clear()
        pairs = [
            (self.sequences[:, :count], torch.from_numpy(np.stack([chunk.last_ids, chunk.positions, chunk.remaining]))),
            (self.table[:count, :width], torch.from_numpy(chunk.table)),
            (self.noise[: chunk.num_steps, :count], noise.transpose(0, 1)),
        ]
        if temperatures is not None:
            pairs.append((self.temperatures[:count], torch.from_numpy(temperatures)))
        for target, values in pairs:
            target.copy_(upload(values, self.device))

    def read(self, chunk: Chunk) -> NDArray[np.float32]:
        """Wait for the chunk's steps, and return their tokens, log-probs and entropy as `(3, B, steps)`."""
        return self.results[: chunk.num_steps, :, : len(chunk.rows)].cpu().numpy().transpose(1, 2, 0)


@dataclass(frozen=True)
class DecodingStep:
    """Calling this samples one token for each of the first `size` slots, and moves those slots on.

    A sequence that has ended stays in its slot until the chunk is over, but neither reads nor writes the KV cache.
    """

    model: Any
    cache: KVCache
    states: RecurrentStates | None
    buffers: DecodingBuffers
    choice: TokenChoice
    size: int
    width: int
    """How much of the page table to read."""

    def __call__(self) -> None:
        buffers, choice, size = self.buffers, self.choice, self.size
        last_ids, positions, remaining = buffers.sequences[:, :size]
        lengths = torch.where(remaining > 0, positions + 1, 0).int()
        logits = self.model(
            input_ids=last_ids[:, None],
            position_ids=positions[:, None],
            trl_ext_layout=DecodingAttention(self.cache, buffers.table[:size, : self.width], lengths),
            **cache_arguments(None if self.states is None else self.states.view(size)),
        ).logits[:, 0]
        # A model's image token may lie beyond its head.
        if count := sum(token < logits.shape[1] for token in choice.suppressed_ids):
            suppressed = buffers.token_sets[choice.suppressed_ids][:count]
            tokens, logps, entropy = draw_without(suppressed, self._draw, logits, choice.temperature)
        else:
            tokens, logps, entropy = self._draw(logits)
        buffers.results[:, :, :size].index_copy_(0, buffers.step, torch.stack([tokens.float(), logps, entropy])[None])
        buffers.step.add_(1)
        last_ids.copy_(tokens)
        remaining.sub_(1).masked_fill_((tokens[:, None] == buffers.token_sets[choice.stop_ids]).any(dim=1), 0)
        positions.add_(remaining > 0)  # an idle slot must not move past the model's last position

    def _draw(self, logits: Tensor) -> Draw:
        buffers, choice, size = self.buffers, self.choice, self.size
        noise = buffers.noise[:, :size].index_select(0, buffers.step)[0]
        temperatures = buffers.temperatures[:size] if choice.has_row_temperatures else None
        return sample_tokens(logits, noise, temperatures, choice.temperature, choice.top_k, choice.top_p, choice.min_p)
