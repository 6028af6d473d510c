"""The records and type aliases that pass between the backend and the layers above it."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trl_ext.api.episodes import Episode

Ids = Sequence[int]
Model = Any
"""A transformers model, which may have a PEFT adapter, and may be inside a wrapper such as DDP's."""
Images = Sequence[Sequence[Any]]
"""A list of images for each row."""
HeadKernel = Callable[..., tuple[Tensor, Tensor]]
"""A function with the signature of `kernels.head.trainable_head`. It returns log-probs and entropy."""

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Settings(Protocol):
    """The fields of `trl.GRPOConfig` that the layers above the backend read."""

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
    vllm_importance_sampling_mode: str
    vllm_importance_sampling_clip_min: float | None
    vllm_importance_sampling_clip_max: float | None
    mixed_precision: str
    tf32: bool | None
    activation_checkpointing: bool


class SamplingOptions(NamedTuple):
    """How to sample one completion."""

    max_tokens: int | None
    """The most tokens to sample. None means no limit."""
    temperature: float | None = None
    """0 means greedy decoding, and None the run's temperature."""


class Completions(NamedTuple):
    """Sampled completions, one for each prompt."""

    ids: Sequence[Ids]
    logps: Sequence[Sequence[float | None]] | None
    """The sampler's log-prob of each token, if it reports any. For a token, None and NaN both mean "unknown"."""
    candidates: Sequence[Sequence[Ids]] | None = None
    """For each token, the candidate set that vLLM sampled it from, if `logps` are normalised over such sets."""


class GenerationOutput(NamedTuple):
    """The completions that TRL sampled and scored. Each field covers this rank's rows, unless it says otherwise."""

    prompt_ids: Sequence[Ids]
    completions: Completions
    texts: Sequence[str]
    """The completions, decoded without special tokens."""
    episodes: Sequence[Episode] | None
    """None for plain single-turn completions. The episodes' `images` are not filled in: see `tool_images`."""
    turn_field_error: str | None
    """Why a `rollout_func`'s `turn_rewards` or `turn_states` were ignored, if they were."""
    prompt_images: Images
    tool_images: Images
    """The images that tools returned."""
    scores: list[list[float]]
    """For the rows of all ranks, each reward function's score. NaN means that the function returned None."""
    log_columns: dict[str, list[Any]]
    """For the rows of all ranks, the columns that the reward functions passed to `log_extra`."""
    metrics: Mapping[str, Sequence[float]]
    """The metrics that TRL would have logged for this call."""
    rollout_fields: set[str]
    """The names of the extra fields that a `rollout_func` returned for the reward functions."""


class ForwardOutput(NamedTuple):
    """The result of a forward pass: two `(B, T)` tensors, and the router loss of a mixture of experts."""

    logps: Tensor
    entropy: Tensor
    aux_loss: Tensor | None = None


class Sampler(Protocol):
    """A replacement for a model's `generate`. Every rank must take part in each call."""

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, generation_config: Any, **others: Any) -> Tensor: ...

    def generate_dummy(self) -> None:
        """Take part in a call for which this rank has no rows."""

    def release(self) -> None:
        """Free the KV cache that calls with `keep_cache` have left. A rank may call this on its own."""


class Shard(Protocol):
    """This rank's part of one of the policy's weights. Without sharding it is the whole weight."""

    values: Tensor
    """The local values. They share memory with the policy, so writing to them changes the policy."""
    shape: torch.Size
    """The shape of the whole weight."""

    def gather_full(self, part: Tensor) -> Tensor:
        """Join every rank's part of a tensor that is sharded like `values`. Every rank must call this."""

    def local_shard(self, whole: Tensor) -> Tensor:
        """Return this rank's part of a tensor that has the weight's shape. A rank may call this on its own."""


def encode_png(image: Any) -> bytes:
    """Return a Pillow image as a PNG file. An image whose mode PNG lacks, such as CMYK, is converted to RGB."""
    file = io.BytesIO()
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def decode_png(data: bytes) -> Any:
    """Return the Pillow image that `encode_png` encoded."""
    from PIL import Image  # only a run with images needs Pillow

    return Image.open(io.BytesIO(data))
