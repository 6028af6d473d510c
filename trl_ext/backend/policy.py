"""Forward passes through TRL's policy and reference model."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import use_adapter

from trl_ext.backend import policy_fused_head as fused_head
from trl_ext.backend.policy_image_inputs import process_images
from trl_ext.backend.records import ForwardOutput, HeadKernel, Images, Model
from trl_ext.backend.weights import add_head
from trl_ext.utils.patching import patch_attributes


class TrlPolicy:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def model(self) -> Model:
        return self.unwrap(self._trainer.model)

    @property
    def temperature(self) -> float:
        return float(self._trainer.temperature)

    @property
    def has_aux_loss(self) -> bool:
        return bool(self._trainer.aux_loss_enabled)

    def unwrap(self, model: Model) -> Model:
        return self._trainer.accelerator.unwrap_model(model)

    def autocast(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._trainer.accelerator.autocast()
        return context

    def forward_padded(
        self, model: Model, ids: Tensor, attended: Tensor, last: int, aux_loss: bool, images: Images
    ) -> ForwardOutput:
        is_reference = model is self._trainer.ref_model  # TRL gives that a head without entropy
        seen = self._image_arguments(ids, images) if any(images) else {}
        with fused_head.gather_head_with_fsdp(self.unwrap(model)):
            logps, entropy, aux = self._trainer._get_per_token_logps_and_entropies(
                model, ids, attended, last, compute_entropy=not is_reference, compute_aux_loss=aux_loss, **seen
            )
        return ForwardOutput(logps, torch.zeros_like(logps) if entropy is None else entropy, aux)

    def _image_arguments(self, ids: Tensor, images: Images) -> dict[str, Any]:
        inputs = process_images(self._trainer, images)
        # TRL counts tiles only to cut the rows into chunks. These rows are one chunk, so the total is all that matters.
        tiles = [len(inputs.pixels["pixel_values"]), *[0] * (len(images) - 1)]
        pixels = self._trainer._prepare_input(inputs.pixels)  # to the device, and under DeepSpeed to its dtype
        return {**pixels, **inputs.marks(ids), "num_images": list(map(len, images)), "num_tiles": tiles}

    def forward_packed(self, model: Model, labels: Tensor, inputs: Mapping[str, Any]) -> ForwardOutput:
        with fused_head.gather_head_with_fsdp(self.unwrap(model)), self.autocast():
            output = model(**inputs, shift_labels=labels, fused_lm_head=True)
        logps = output.log_probs
        return ForwardOutput(logps, torch.zeros_like(logps) if output.entropy is None else output.entropy)

    def use_head_kernel(self, kernel: HeadKernel) -> AbstractContextManager[None]:
        return fused_head.replace_head_kernel(kernel)

    @contextmanager
    def no_grad_model(self, reference: bool) -> Iterator[Model]:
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
        """TRL's head has its temperature built in, so a second one stands in front of it for a while."""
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
