"""TRL's fused head, with another kernel in the place of its own.

The rest of that head stays TRL's. It runs inside the wrapped model's forward pass, where FSDP has made the weight
whole, and gathers it under ZeRO 3. It also finds a multimodal wrapper's body, reads the logits' scale and cap from the
config, and adds the router's loss. So each of these is as on the plain path.

What a vision-language model reads besides token ids, for any rows whose ids already hold their images' tokens.

Forward passes through TRL's policy and reference model.

TRL's own loss, on a forward pass that is already done.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer import utils
from trl.trainer.utils import use_adapter

from trl_ext.backend.records import ForwardOutput, HeadKernel, Images, Model
from trl_ext.backend.weights import add_head
from trl_ext.kernels.head import LogitTransform
from trl_ext.utils.patching import patch_attributes


@contextmanager
def replace_head_kernel(kernel: HeadKernel) -> Iterator[None]:
    function = SimpleNamespace(apply=partial(_call, kernel))
    # Unless `_use_triton` is true, the head hands its kernel every position, prompts and padding too.
    with patch_attributes(utils, _ChunkedLogProbFunction=function, _use_triton=lambda device: True):
        yield


@contextmanager
def gather_head_with_fsdp(model: Any) -> Iterator[None]:
    """Within it, a trained head that FSDP 2 has left sharded is gathered by FSDP, which then averages its gradient.

    TRL reads the head's weight without calling the head, so FSDP gathers it only if it shares a unit with the last norm
    or the embeddings. In a multimodal wrapper it need not. TRL would then gather it alone, and each rank would train
    its shard on its own rows, with no error.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    head = model.get_output_embeddings()
    if not (hasattr(head, "unshard") and torch.is_grad_enabled()):
        yield
        return

    def after_the_body(*_: object) -> None:
        if any(isinstance(weight, DTensor) and weight.requires_grad for weight in head.parameters()):
            head.unshard()

    with model.base_model.register_forward_hook(after_the_body):
        yield


def _call(
    kernel: HeadKernel,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    tile_width: int,
    cap: float | None,
    multiplier: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None,
) -> tuple[Tensor | None, ...]:
    """Takes and gives what TRL's kernel does. That multiplies the logits, caps them, and divides by the temperature."""
    if set(outputs) - {"log_probs", "entropy"} or support_ids is not None or score_ids is not None:
        raise NotImplementedError("TRL's head was asked for more than the targets' log-probs and the entropy")
    if vocab_size is not None and vocab_size < len(weight):
        raise NotImplementedError("the model leaves the padding rows of its head out of the softmax")
    if torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    curve = LogitTransform(multiplier / temperature, None if cap is None else cap / multiplier)
    logps, entropy = kernel(hidden, weight, targets, bias, curve, utils.maybe_gather_lm_head_ctx)
    return logps, entropy, None, None, None, None


class TrlPolicy:
    """The model. Beneath DDP's wrapper gradients would not be averaged, so each method takes the model to call."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def model(self) -> Model:
        """The policy, without any wrapper."""
        return self.unwrap(self._trainer.model)

    @property
    def temperature(self) -> float:
        return float(self._trainer.temperature)

    @property
    def has_aux_loss(self) -> bool:
        """Whether the loss includes a mixture of experts' router loss."""
        return bool(self._trainer.aux_loss_enabled)

    def unwrap(self, model: Model) -> Model:
        return self._trainer.accelerator.unwrap_model(model)

    def autocast(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._trainer.accelerator.autocast()
        return context

    def forward_padded(
        self, model: Model, ids: Tensor, attended: Tensor, last: int, aux_loss: bool, images: Images
    ) -> ForwardOutput:
        """The trainer's own forward pass, for the `last` tokens of each padded row."""
        is_reference = model is self._trainer.ref_model  # TRL gives that a head without entropy
        seen = {"images": list(images)} if any(images) else {}
        with gather_head_with_fsdp(self.unwrap(model)):
            logps, entropy, aux = self._trainer._get_per_token_logps_and_entropies(
                model, ids, attended, last, compute_entropy=not is_reference, compute_aux_loss=aux_loss, **seen
            )
        return ForwardOutput(logps, torch.zeros_like(logps) if entropy is None else entropy, aux)

    def forward_packed(self, model: Model, labels: Tensor, inputs: Mapping[str, Any]) -> ForwardOutput:
        """The trainer's own head on one packed row, in the shape of `labels`: the tokens that are predicted."""
        with gather_head_with_fsdp(self.unwrap(model)), self.autocast():
            output = model(**inputs, shift_labels=labels, fused_lm_head=True)
        logps = output.log_probs
        return ForwardOutput(logps, torch.zeros_like(logps) if output.entropy is None else output.entropy)

    def use_head_kernel(self, kernel: HeadKernel) -> AbstractContextManager[None]:
        """Within it, the trainer's head leaves its work to this kernel, and passes it only the scored tokens."""
        return replace_head_kernel(kernel)

    @contextmanager
    def no_grad_model(self, reference: bool) -> Iterator[Model]:
        """The policy, or the reference model, ready for forward passes without gradient."""
        trainer = self._trainer
        model, adapter = trainer.model, nullcontext()
        if reference and trainer.ref_model is not None:
            model = trainer.ref_model
        elif reference:  # the policy without its adapter, or with the copy that it started from
            adapter = use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)
        no_checkpoints = disable_gradient_checkpointing(trainer.model, trainer.args.gradient_checkpointing_kwargs)
        with torch.no_grad(), no_checkpoints, adapter:
            yield model

    @contextmanager
    def use_temperature(self, temperature: float | None, model: Model) -> Iterator[None]:
        """Within it, the model's log-probs and entropy are at this temperature. None is the run's.

        TRL's head has its temperature built in, so a second one stands in front of it for a while.
        """
        if temperature is None or temperature == self.temperature:
            yield
            return
        model = self.unwrap(model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        with (
            patch_attributes(model, forward=model.forward),
            patch_attributes(self._trainer, temperature=temperature),
            self.autocast(),
        ):
            add_head(self._trainer, model, temperature)
            yield


class TrlLoss:
    weighs_kl_by_sequence = False

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def beta(self) -> float:
        """The weight of the KL penalty."""
        return float(self._trainer.beta)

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
        trainer = self._trainer
        ids = torch.zeros_like(mask, dtype=torch.long)  # TRL only hands them to the forward pass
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
            """TRL gathers a metric for each row, and here the ranks differ in rows. It skips NaN."""
            return gather(accelerator.pad_across_processes(values, pad_index=torch.nan) if values.dim() else values)

        with (
            patch_attributes(trainer, beta=0.0, importance_sampling_level=level),
            patch_attributes(trainer, _get_per_token_logps_and_entropies=lambda *args, **kwargs: output),
            patch_attributes(accelerator, gather=gather_uneven),
        ):
            loss: Tensor = trainer._compute_loss(None, inputs)
        return loss

    def log_kl(self, kl: Tensor, mask: Tensor) -> None:
        own = torch.stack([torch.where(mask, kl, 0.0).sum(), mask.sum()])
        total, count = self._trainer.accelerator.reduce(own, "sum")
        self._trainer._metrics["train"]["kl"].append((total / count).item())  # TRL skips the NaN of no tokens
