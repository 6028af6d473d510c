"""TRL's own loss, on a forward pass that is already done."""

from typing import Any

import torch
from torch import Tensor

from trl_ext.backend import trl_api as seams
from trl_ext.backend.records import ForwardOutput
from trl_ext.utils.patching import patch_attributes


class TrlLoss:
    weighs_kl_by_sequence = seams.WEIGHS_KL_BY_SEQUENCE

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def beta(self) -> float:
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
