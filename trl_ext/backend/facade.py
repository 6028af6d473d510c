"""What is known of a TRL trainer's data and set-up at the moment that it is asked."""

from collections.abc import Mapping
from typing import Any

from trl_ext.backend import fallback
from trl_ext.fast.paths import FastPathSetup


class TrainerInfo:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def train_dataset(self) -> Any:
        return self._trainer.train_dataset

    @property
    def eval_datasets(self) -> Mapping[str, Any]:
        held_out = self._trainer.eval_dataset
        if held_out is None or self._trainer.args.eval_strategy == "no":
            return {}
        return held_out if isinstance(held_out, Mapping) else {"": held_out}

    @property
    def setup(self) -> FastPathSetup:
        trainer, args = self._trainer, self._trainer.args
        elsewhere = trainer.use_vllm or args.use_transformers_continuous_batching or trainer.rollout_func
        return FastPathSetup(
            args=args,
            model=trainer.accelerator.unwrap_model(trainer.model),
            is_sharded=bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled),
            has_aux_loss=bool(trainer.aux_loss_enabled),
            has_custom_forward=fallback.FORWARD_METHOD in trainer._overridden,
            generation_config=None if elsewhere else trainer.generation_config,
            temperature=trainer.temperature,
            stop_ids=frozenset(trainer.eos_token_ids),
        )
