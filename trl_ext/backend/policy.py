"""Forward passes through TRL's policy and reference model, and TRL's loss on a finished forward pass.

Every pass goes through TRL's fused LM head, and the fast paths replace only the kernel inside that head. The rest of it
runs within the wrapped model's forward pass, where FSDP has gathered the weight, and it gathers the weight itself under
ZeRO 3. It also finds a multimodal model's backbone, reads the logits' scale and cap from the config, and computes the
router loss. So all of that is the same with and without the fast paths.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import trl
from torch import Tensor
from torch.distributed.tensor import DTensor
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer import grpo_trainer, utils
from trl.trainer.utils import use_adapter

from trl_ext.backend.records import ForwardOutput, HeadKernel, Images, Model
from trl_ext.backend.weights import add_fused_head
from trl_ext.errors import UsageError
from trl_ext.fast.packing import IGNORE_INDEX
from trl_ext.kernels.divergence import HeadInputs
from trl_ext.kernels.head import GatherWeights, LogitTransform
from trl_ext.utils.patching import patch_attributes

_PPO_LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
"""The loss types that differ from one another only in their normalisation."""


class TrlPolicy:
    """Runs the policy, or another model that has TRL's head.

    The forward methods take the model to call, because a training pass must go through the wrapper that the training
    loop provides. Beneath DDP's wrapper, gradients would not be averaged over the ranks.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # accelerate walks through all the modules to unwrap a model, which takes milliseconds with LoRA.
        self._unwrap = lru_cache(maxsize=4)(trainer.accelerator.unwrap_model)

    @property
    def model(self) -> Model:
        """The policy, without any distributed wrapper."""
        return self.unwrap(self._trainer.model)

    @property
    def temperature(self) -> float:
        return float(self._trainer.temperature)

    @property
    def has_aux_loss(self) -> bool:
        """Whether the loss includes the router loss of a mixture of experts."""
        return bool(self._trainer.aux_loss_enabled)

    def unwrap(self, model: Model) -> Model:
        return self._unwrap(model)

    def autocast(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._trainer.accelerator.autocast()
        return context

    def forward_padded(
        self, model: Model, ids: Tensor, attention_mask: Tensor, logits_to_keep: int, aux_loss: bool, images: Images
    ) -> ForwardOutput:
        """Run TRL's own forward pass on padded rows, and score the last `logits_to_keep` tokens of each.

        The entropy is 0 for TRL's reference model, whose head does not compute it.
        """
        trainer = self._trainer
        options: dict[str, Any] = {"compute_entropy": model is not trainer.ref_model, "compute_aux_loss": aux_loss}
        if any(images):
            options["images"] = list(images)
        with gather_head_with_fsdp(self.unwrap(model)):
            logps, entropy, router_loss = trainer._get_per_token_logps_and_entropies(
                model, ids, attention_mask, logits_to_keep, **options
            )
        return ForwardOutput(logps, torch.zeros_like(logps) if entropy is None else entropy, router_loss)

    def forward_packed(self, model: Model, labels: Tensor, inputs: Mapping[str, Any]) -> ForwardOutput:
        """Run the model on one packed sequence. `labels` holds each position's next token, and shapes the results."""
        layout = inputs.get("trl_ext_layout")
        selection = nullcontext() if layout is None else _select_without_waiting(labels, layout.num_labels)
        with gather_head_with_fsdp(self.unwrap(model)), self.autocast(), selection:
            output = model(**inputs, shift_labels=labels, fused_lm_head=True)
        logps = output.log_probs
        return ForwardOutput(logps, torch.zeros_like(logps) if output.entropy is None else output.entropy)

    def use_head_kernel(self, kernel: HeadKernel) -> AbstractContextManager[None]:
        """Have TRL's head call this kernel in the block, on only the tokens that are scored."""
        function = SimpleNamespace(apply=partial(_call_head_kernel, kernel))
        # Unless `_use_triton` is true, the head passes its kernel every position, including prompts and padding.
        return patch_attributes(utils, _ChunkedLogProbFunction=function, _use_triton=lambda device: True)

    def observe_head(self, observer: Callable[[HeadInputs, GatherWeights], None]) -> AbstractContextManager[None]:
        """In the block, show `observer` the scored tokens' inputs to the head's kernel, whichever kernel that is."""
        function = utils._ChunkedLogProbFunction

        def apply(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *rest: Any) -> Any:
            temperature, _, softcap, logit_scale, *_ = rest
            head = _to_head_inputs(hidden, weight, bias, temperature, softcap, logit_scale)
            observer(head, utils.maybe_gather_lm_head_ctx)
            return function.apply(hidden, weight, bias, targets, *rest)

        return patch_attributes(utils, _ChunkedLogProbFunction=SimpleNamespace(apply=apply), _use_triton=lambda _: True)

    @contextmanager
    def no_grad_model(self, reference: bool) -> Iterator[Model]:
        """Yield the reference model or the policy, with gradients and gradient checkpointing turned off."""
        trainer = self._trainer
        model, adapter = trainer.model, nullcontext()
        if reference and trainer.ref_model is not None:
            model = trainer.ref_model
        elif reference:  # the policy with its adapter disabled, or with TRL's copy of the starting adapter
            adapter = use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)
        no_checkpointing = disable_gradient_checkpointing(trainer.model, trainer.args.gradient_checkpointing_kwargs)
        with torch.no_grad(), no_checkpointing, adapter:
            yield model

    @contextmanager
    def use_temperature(self, temperature: float | None, model: Model) -> Iterator[None]:
        """Compute the model's log-probs and entropy at this temperature in the block. None means the run's.

        TRL fixes a head's temperature when it adds the head, so a second head is added for the length of the block.
        """
        if temperature is None or temperature == self.temperature:
            yield
            return
        model = _without_adapter_wrapper(self.unwrap(model))
        with (
            patch_attributes(model, forward=model.forward),  # restores the first head afterwards
            patch_attributes(self._trainer, temperature=temperature),
            self.autocast(),
        ):
            add_fused_head(self._trainer, model, temperature)
            yield


class TrlLoss:
    """TRL's policy loss, computed on the results of a forward pass that we have already run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def beta(self) -> float:
        """The coefficient of the KL penalty."""
        return float(self._trainer.beta)

    @property
    def is_plain_ppo(self) -> bool:
        """Whether `policy_loss` is PPO's clipped loss and nothing more. A callback may change that during a run."""
        trainer = self._trainer
        is_overridden = getattr(trainer._compute_loss, "__func__", None) is not trl.GRPOTrainer._compute_loss
        return trainer.loss_type in _PPO_LOSS_TYPES and not (
            is_overridden
            or trainer.args.delta is not None
            or trainer.off_policy_mask_threshold is not None
            or trainer.top_entropy_quantile < 1
            or trainer._entropy_bonus_enabled
            or trainer.aux_loss_enabled
            or (trainer.use_vllm and trainer.vllm_importance_sampling_correction)
        )

    @property
    def clip_bounds(self) -> tuple[float, float]:
        """The lowest and the highest importance ratio that PPO's loss does not clip."""
        return 1 - self._trainer.epsilon_low, 1 + self._trainer.epsilon_high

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
        """Return the result of TRL's `_compute_loss`, without the KL penalty. Every rank must call this.

        Args:
            output: The forward pass, with `(B, T)` log-probs.
            mask: Which of the `(B, T)` tokens are trained on.
            advantages: One for each row, or one for each token.
            old_logps: The denominators of the importance ratio.
            sampler_logps: vLLM's log-probs, for its importance-sampling correction. NaN leaves a token uncorrected.
            level: The `importance_sampling_level` to use.
            batch_tokens: The number of tokens by which a token-level `loss_type`, such as "dapo", divides.
        """
        trainer = self._trainer
        ids = torch.zeros_like(mask, dtype=torch.long)  # TRL only passes them to the forward pass, which is replaced
        inputs = {
            "prompt_ids": ids[:, :0],
            "prompt_mask": ids[:, :0],
            "completion_ids": ids,
            "completion_mask": mask.long(),
            "advantages": advantages,
            "old_per_token_logps": old_logps,
            "num_items_in_batch": torch.tensor(batch_tokens, device=mask.device),
        }
        if sampler_logps is not None:
            inputs["sampling_per_token_logps"] = sampler_logps
        accelerator, gather = trainer.accelerator, trainer.accelerator.gather

        def gather_uneven(values: Tensor) -> Any:
            # TRL gathers per-row metrics, and our ranks differ in their numbers of rows. TRL's statistics skip NaN.
            return gather(accelerator.pad_across_processes(values, pad_index=torch.nan) if values.dim() else values)

        with (
            patch_attributes(trainer, beta=0.0, importance_sampling_level=level),
            patch_attributes(trainer, _get_per_token_logps_and_entropies=lambda *args, **kwargs: output),
            patch_attributes(accelerator, gather=gather_uneven),
        ):
            loss: Tensor = trainer._compute_loss(None, inputs)
        return loss


@contextmanager
def gather_head_with_fsdp(model: Any) -> Iterator[None]:
    """Have FSDP 2 gather a trained LM head in the block's forward pass, so that FSDP also averages its gradient.

    TRL reads the head's weight without calling the head. So FSDP gathers the weight only if it shares a unit with the
    final norm or the embeddings, which in a multimodal model it may not. TRL would then gather the weight by itself,
    and each rank would silently train its shard of the head on only its own rows.
    """
    model = _without_adapter_wrapper(model)
    head = model.get_output_embeddings()
    if not (hasattr(head, "unshard") and torch.is_grad_enabled()):
        yield
        return

    def unshard_head(*_: object) -> None:
        if any(isinstance(weight, DTensor) and weight.requires_grad for weight in head.parameters()):
            head.unshard()

    with model.base_model.register_forward_hook(unshard_head):
        yield


def keep_checkpointing() -> AbstractContextManager[None]:
    """Keep TRL from turning gradient checkpointing off and on again around its passes for old and reference log-probs.

    The pipeline leaves those passes out, and each switch visits every module several times.
    """
    return patch_attributes(grpo_trainer, disable_gradient_checkpointing=lambda *_: nullcontext())


def check_head_can_be_compared(model: Model) -> None:
    """Raise if our kernel cannot run this model's head. A plugin that compares whole distributions needs the kernel."""
    config = model.config.get_text_config()
    if (getattr(config, "unpadded_vocab_size", None) or config.vocab_size) < config.vocab_size:
        raise UsageError(
            "A plugin compares two models' distributions over the vocabulary, which does not work with a model that "
            "leaves rows of its LM head out of the softmax (unpadded_vocab_size). Use another model, or remove the "
            "plugin."
        )


def _without_adapter_wrapper(model: Model) -> Model:
    """Return the transformers model inside a `PeftModel`. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _select_without_waiting(labels: Tensor, num_labels: int) -> AbstractContextManager[None]:
    """If TRL's head calls our kernel in the block, have it pass every position, and select the scored ones here.

    TRL selects them with a boolean index. Not knowing their number, it waits for the device four times in a pass.
    """
    function = utils._ChunkedLogProbFunction
    if not isinstance(function, SimpleNamespace):
        return nullcontext()
    scored = (labels.flatten() == IGNORE_INDEX).to(torch.uint8).argsort(stable=True)[:num_labels]

    def apply(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *rest: Any) -> list[Tensor | None]:
        results = function.apply(hidden.index_select(0, scored), weight, bias, targets.index_select(0, scored), *rest)
        return [
            None if values is None else values.new_zeros(len(hidden)).scatter(0, scored, values) for values in results
        ]

    return patch_attributes(utils, _ChunkedLogProbFunction=SimpleNamespace(apply=apply), _use_triton=lambda _: False)


def _call_head_kernel(
    kernel: HeadKernel,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None,
) -> tuple[Tensor | None, ...]:
    """Call our kernel with the arguments and results of TRL's `ChunkedLogProbFunction.apply`.

    Raises:
        NotImplementedError: If our kernel cannot do what is asked. In the self-test this turns the fast path off.
    """
    if set(outputs) - {"log_probs", "entropy"} or support_ids is not None or score_ids is not None:
        raise NotImplementedError("TRL's head was asked for more than the targets' log-probs and the entropy")
    if vocab_size is not None and vocab_size < len(weight):
        raise NotImplementedError("the model leaves the padding rows of its head out of the softmax")
    hidden, _, _, transform = _to_head_inputs(hidden, weight, bias, temperature, softcap, logit_scale)
    logps, entropy = kernel(hidden, weight, targets, bias, transform, utils.maybe_gather_lm_head_ctx)
    return logps, entropy, None, None, None, None  # TRL's four other outputs were not asked for


def _to_head_inputs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float, softcap: float | None, logit_scale: float
) -> HeadInputs:
    """TRL's kernel multiplies the logits by their scale, soft-caps them, and then divides them by the temperature."""
    if torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    transform = LogitTransform(logit_scale / temperature, None if softcap is None else softcap / logit_scale)
    return HeadInputs(hidden, weight, bias, transform)
