"""The records and type aliases that pass between the backend and the layers above it."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trl_ext.api.episodes import Episode

Ids = Sequence[int]
Model = Any
"""A transformers model, perhaps with an adapter, perhaps in a wrapper such as DDP's."""
Images = Sequence[Sequence[Any]]
"""For each of some rows, its images."""
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Sampler(Protocol):
    """Stands in for a model's `generate`. All ranks take part in each call."""

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, generation_config: Any, **others: Any) -> Tensor: ...

    def generate_dummy(self) -> None:
        """Take part in a call for which this rank has no rows."""


class Settings(Protocol):
    """The fields of `trl.GRPOConfig` that the adapter reads."""

    seed: int
    output_dir: str
    should_save: bool
    eval_strategy: str
    num_generations: int
    generation_batch_size: int
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    steps_per_generation: int
    num_iterations: int
    temperature: float
    max_completion_length: int | None
    mask_truncated_completions: bool
    pad_to_multiple_of: int | None
    scale_rewards: str
    multi_objective_aggregation: str
    loss_type: str
    importance_sampling_level: str
    off_policy_mask_threshold: float | None
    use_bias_correction_kl: bool
    sync_ref_model: bool
    use_vllm: bool
    vllm_importance_sampling_correction: bool
    mixed_precision: str
    tf32: bool | None


class SamplingOptions(NamedTuple):
    """How to sample after one context."""

    max_tokens: int | None
    """The most tokens. None is no limit."""
    temperature: float | None = None
    """0 is greedy, and None the run's."""


class Completions(NamedTuple):
    """What was sampled after some contexts."""

    ids: Sequence[Ids]
    logps: Sequence[Sequence[float | None]] | None
    """What the sampler reported for each token, if it reports anything. None and NaN both mean "unknown"."""


class GenerationOutput(NamedTuple):
    """The policy's own rollouts, as the trainer samples and scores them."""

    prompt_ids: Sequence[Ids]
    completions: Completions
    texts: Sequence[str]
    """The completions, decoded without special tokens."""
    episodes: Sequence[Episode] | None
    """None if the policy wrote each completion whole, with nothing else taking part. They lack their images."""
    turn_field_error: str | None
    """Why the rewards or states that a `rollout_func` gave for the turns were passed over."""
    prompt_images: Images
    tool_images: Images
    scores: list[list[float]]
    """For the rows of all ranks: each reward function's score, or NaN."""
    log_columns: dict[str, list[Any]]
    """For the rows of all ranks: what the reward functions gave to `log_extra`."""
    metrics: Mapping[str, Sequence[float]]
    """What the trainer would have logged for these rows."""
    rollout_fields: set[str]
    """The names of what a `rollout_func` gave the rewards besides the dataset's columns."""


class ForwardOutput(NamedTuple):
    """A forward pass: `(B, T)` tensors, and the auxiliary loss of a mixture of experts."""

    logps: Tensor
    entropy: Tensor
    aux_loss: Tensor | None = None


HeadKernel = Callable[..., tuple[Tensor, Tensor]]
"""Takes and gives what `kernels.head.trainable_head` does."""


class Shard(Protocol):
    """This rank's part of one weight, which without sharding is all of it."""

    values: Tensor
    """The policy's own memory."""
    shape: torch.Size
    """Of the whole weight."""

    def gather_full(self, part: Tensor) -> Tensor:
        """The whole tensor, from every rank's part of one that is cut as `values` is."""

    def local_shard(self, whole: Tensor) -> Tensor:
        """The reverse, which any one rank may call."""


def encode_png(image: Any) -> bytes:
    """Return a Pillow image as a PNG file. An image whose mode PNG lacks, such as CMYK, is converted to RGB."""
    file = io.BytesIO()
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def decode_png(data: bytes) -> Any:
    """Return the Pillow image that `encode_png` encoded."""
    from PIL import Image  # only a run with images needs Pillow

    return Image.open(io.BytesIO(data))


def __getattr__(name: str) -> Any:
    """Serves the modules that still import `Backend` or `Facts` from here."""
    if name not in ("Backend", "Facts"):
        raise AttributeError(name)
    from trl_ext.backend import facade

    return facade.Backend if name == "Backend" else facade.TrainerInfo
