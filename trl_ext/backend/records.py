"""What the adapter asks of a trainer: to generate, score, run the model, finish a loss, and keep its loop going.

Unless a method says otherwise, it takes this rank's share of some work, and every rank must call it equally often.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trl_ext.api.episodes import AgentSetup, Episode, EpisodeStart
from trl_ext.api.types import Group, Prompt, Rollout
from trl_ext.fast.paths import FastPathSetup
from trl_ext.utils.distributed import Ranks

Ids = Sequence[int]
Model = Any
"""A transformers model, perhaps with an adapter, perhaps in a wrapper such as DDP's."""
Images = Sequence[Sequence[Any]]
"""For each of some rows, its images."""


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


class Generation(Protocol):
    @property
    def tokenizer(self) -> Any: ...

    @property
    def processor(self) -> Any:
        """What applies the chat template: the tokenizer, or a multimodal model's processor."""

    @property
    def template_kwargs(self) -> Mapping[str, Any]: ...

    @property
    def stop_ids(self) -> Sequence[int]: ...

    @property
    def agent(self) -> AgentSetup: ...

    @property
    def vllm_max_length(self) -> int | None:
        """The most tokens that vLLM allows a prompt and its completion together. None without vLLM, or if unknown."""

    @property
    def reports_policy_logps(self) -> bool:
        """Whether the log-probs that come with drawn rows are the policy's at its temperature, but for rounding."""

    def tokenize(self, prompt: Prompt, with_tools: bool = True) -> list[int]:
        """The ids that the policy reads, chat template, tools and all. Any one rank may call it."""

    def generate_and_score(
        self, rows: list[dict[str, Any]], sampler: Sampler | None, given: Completions | None
    ) -> GenerationOutput:
        """Sample and score one completion of each dataset row. `given` completions take the place of the samples."""

    def roll_out_episodes(
        self, rows: list[dict[str, Any]], starts: Sequence[EpisodeStart], sampler: Sampler | None
    ) -> GenerationOutput:
        """As `draw`, for episodes that begin as `starts` say. They need not come in groups, and nothing is logged."""

    def generate(
        self, contexts: list[list[int]], images: Images, orders: Sequence[SamplingOptions], sampler: Sampler | None
    ) -> Completions:
        """One turn after each context, which may run past its budget, up to the largest.

        `orders` has one for each of the contexts of all ranks, in rank order. Ranks have equal shares.
        """

    def keep_vllm_awake(self) -> AbstractContextManager[None]:
        """The weights do not change within it, so a sampler that sleeps between calls may stay awake."""

    def use_temperature(self, temperature: float | None) -> AbstractContextManager[None]:
        """Within it, sample at this temperature, and greedily at 0. None keeps the run's."""


class Scoring(Protocol):
    @property
    def weights(self) -> dict[str, float]:
        """Each reward function's weight, by a name that no other has."""

    @property
    def parameter_names(self) -> set[str]:
        """The names of all the reward functions' parameters."""

    def score(self, rows: list[dict[str, Any]], rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Each function's score, or NaN, for completions that the trainer did not draw. It logs nothing."""


HeadKernel = Callable[..., tuple[Tensor, Tensor]]
"""Takes and gives what `kernels.head.trainable_head` does."""


class Policy(Protocol):
    """The model. Beneath DDP's wrapper gradients would not be averaged, so each method takes the model to call."""

    @property
    def model(self) -> Model:
        """The policy, without any wrapper."""

    @property
    def temperature(self) -> float: ...

    @property
    def has_aux_loss(self) -> bool:
        """Whether the loss includes a mixture of experts' router loss."""

    def unwrap(self, model: Model) -> Model: ...

    def autocast(self) -> AbstractContextManager[None]: ...

    def forward_padded(
        self, model: Model, ids: Tensor, attended: Tensor, last: int, aux_loss: bool, images: Images
    ) -> ForwardOutput:
        """The trainer's own forward pass, for the `last` tokens of each padded row."""

    def forward_packed(self, model: Model, labels: Tensor, inputs: Mapping[str, Any]) -> ForwardOutput:
        """The trainer's own head on one packed row, in the shape of `labels`: the tokens that are predicted."""

    def use_head_kernel(self, kernel: HeadKernel) -> AbstractContextManager[None]:
        """Within it, the trainer's head leaves its work to this kernel, and passes it only the scored tokens."""

    def no_grad_model(self, reference: bool) -> AbstractContextManager[Model]:
        """The policy, or the reference model, ready for forward passes without gradient."""

    def use_temperature(self, temperature: float | None, model: Model) -> AbstractContextManager[None]:
        """Within it, the model's log-probs and entropy are at this temperature. None is the run's."""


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


class Weights(Protocol):
    def check_snapshots_supported(self, plugin: str) -> None:
        """Refuse a stack under which `shards` would not be all that the policy reads."""

    def trainable_shards(self) -> dict[str, Shard]:
        """The policy's trained weights, by name. It drops what is gathered, so the next pass reads these."""

    def load_frozen_model(self, source: str) -> Model:
        """A model or an adapter, sharded as the reference model is, for `Policy`'s passes."""


class Loss(Protocol):
    @property
    def beta(self) -> float:
        """The weight of the KL penalty."""

    @property
    def weighs_kl_by_sequence(self) -> bool:
        """Whether, under sequence-level importance sampling, the KL penalty is corrected by the row's ratio."""

    def policy_loss(
        self,
        output: ForwardOutput,
        mask: Tensor,
        advantages: Tensor,
        old_logps: Tensor,
        sampler_logps: Tensor | None,
        level: str,
        batch_tokens: int,
    ) -> Tensor:
        """The trainer's loss on a finished forward pass, without the KL penalty.

        `level` is that of importance sampling, and `batch_tokens` the denominator of a token-level `loss_type`. A
        sampler's log-prob of NaN gets no correction.
        """

    def log_kl(self, kl: Tensor, mask: Tensor) -> None: ...


class Loop(Protocol):
    """The training loop. It runs a fixed number of micro-steps for each batch, whatever the batch's size."""

    @property
    def step(self) -> int:
        """The optimiser steps that have been taken."""

    @property
    def max_steps(self) -> int: ...

    @property
    def micro_step(self) -> int:
        """The micro-steps that have been taken."""

    @property
    def accumulation_steps(self) -> int:
        """The micro-steps of the current optimiser step. An epoch's last may have fewer than the others."""

    @property
    def ends_optimizer_step(self) -> bool:
        """Whether the optimiser steps after this micro-step."""

    @property
    def step_can_move_weights(self) -> bool:
        """Whether the latest optimiser step had a learning rate above 0, and was not skipped for an overflow."""

    def allow_step_without_gradients(self) -> None:
        """Prepare this optimiser step for having had no backward pass. It then leaves the weights as they are."""

    @property
    def sorts_by_length(self) -> bool:
        """Whether the trainer puts rows of similar lengths into one micro-batch."""

    def set_micro_step(self, micro_step: int) -> None: ...

    def split_like_trl(self, rows: list[int], lengths: list[int]) -> list[list[int]]:
        """This rank's rows, with completions of these lengths, as the trainer would shuffle and split them."""

    def backward(self, model: Model, loss_of: Callable[[Model], Tensor], is_last: bool) -> Tensor:
        """One forward and backward pass; returns its loss. Only a micro-step's last may end the optimiser step."""

    def extra_optimizer_step(self, model: Model) -> AbstractContextManager[None]:
        """The passes within it make an optimiser step that the schedule, the callbacks and the metrics do not see.

        It may begin in a micro-step that ends a step, before any pass of that step, or from `after_optimizer`.
        """

    def call_after_optimizer_step(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Within it the loop calls `action` after each optimiser step, before it counts, logs or saves the step."""

    def observe_steps(self, callback: Any, after_step: Callable[[], None]) -> AbstractContextManager[None]:
        """Within it the loop has this callback, and calls `after_step` once a step is logged, evaluated and saved."""

    def save_checkpoint(self) -> None:
        """Call it from `after_step`."""

    def trl_loop_state(self) -> dict[str, Any]:
        """Where the trainer's own loop stands, for a run that does not go through the engine."""

    def restore_trl_loop_state(self, position: dict[str, Any]) -> None: ...


class Log(Protocol):
    def add(self, name: str, value: float) -> None:
        """One more value of a metric. What is logged is the mean of those since the last time."""

    def set(self, name: str, value: float) -> None:
        """The only value of a metric."""

    def merge_pass_metrics(self, shares: Sequence[float], partial: Sequence[str]) -> AbstractContextManager[None]:
        """Join what the trainer logs for each of an update's passes within the block. `shares` are `Pass.share`.

        A metric under one of the names in `partial` covers fewer rows than in TRL, and gets the suffix `/trained`.
        """

    def pending_metrics(self) -> dict[str, float]:
        """What would be logged now."""

    def drop_clip_ratios(self) -> None: ...

    def set_completions_table(self, groups: Sequence[Group], log_columns: Sequence[Mapping[str, Any]]) -> None:
        """Make these the rows of `log_completions`."""

    def warn(self, message: str) -> None:
        """Only the first rank's warning is shown, and so is only its note."""

    def info(self, message: str) -> None: ...


class Facts(Protocol):
    """What may still change between building a trainer and training it."""

    @property
    def train_dataset(self) -> Any: ...

    @property
    def eval_datasets(self) -> Mapping[str, Any]:
        """The sets that the trainer itself evaluates on, by name."""

    @property
    def setup(self) -> FastPathSetup:
        """What the choice of fast paths rests on."""


@dataclass(frozen=True)
class Backend:
    args: Settings
    ranks: Ranks
    device: torch.device
    generation: Generation
    scoring: Scoring
    policy: Policy
    weights: Weights
    loss: Loss
    loop: Loop
    log: Log
    trainer_info: Facts
