"""`Backend`, through which the layers above reach TRL's trainer without naming any of its internals.

A method that samples, scores or runs a model takes this rank's shard of the work, and every rank must call it the same
number of times.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trl_ext.backend import fallback
from trl_ext.backend.generation import TrlGeneration
from trl_ext.backend.loop import TrlLog, TrlLoop
from trl_ext.backend.policy import TrlLoss, TrlPolicy
from trl_ext.backend.records import Settings
from trl_ext.backend.reward_funcs import TrlScoring
from trl_ext.backend.weights import TrlWeights
from trl_ext.fast.paths import FastPathSetup
from trl_ext.utils.distributed import Ranks


class TrainerInfo:
    """The trainer's data and set-up. They are read afresh each time, since a user may change them before `train`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def train_dataset(self) -> Any:
        return self._trainer.train_dataset

    @property
    def eval_datasets(self) -> Mapping[str, Any]:
        """The datasets that `eval_strategy` evaluates on, by name. A single dataset has an empty name."""
        datasets = self._trainer.eval_dataset
        if datasets is None or self._trainer.args.eval_strategy == "no":
            return {}
        return datasets if isinstance(datasets, Mapping) else {"": datasets}

    @property
    def setup(self) -> FastPathSetup:
        """The facts from which the fast paths are chosen."""
        trainer, args = self._trainer, self._trainer.args
        bypasses_generate = trainer.use_vllm or args.use_transformers_continuous_batching or trainer.rollout_func
        return FastPathSetup(
            args=args,
            model=trainer.accelerator.unwrap_model(trainer.model),
            is_sharded=bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled),
            has_aux_loss=bool(trainer.aux_loss_enabled),
            has_custom_forward=fallback.FORWARD_METHOD in trainer._overridden,
            generation_config=None if bypasses_generate else trainer.generation_config,
            temperature=trainer.temperature,
            stop_ids=frozenset(trainer.eos_token_ids),
        )


@dataclass(frozen=True)
class Backend:
    """One trainer's services, grouped by subject."""

    args: Settings
    ranks: Ranks
    device: torch.device
    generation: TrlGeneration
    scoring: TrlScoring
    policy: TrlPolicy
    weights: TrlWeights
    loss: TrlLoss
    loop: TrlLoop
    log: TrlLog
    trainer_info: TrainerInfo

    @classmethod
    def from_trainer(cls, trainer: Any) -> "Backend":
        """Build the backend of a trainer whose TRL constructor has run. Every rank must call this."""
        ranks, log = Ranks(trainer.accelerator), TrlLog(trainer)
        return cls(
            args=trainer.args,
            ranks=ranks,
            device=trainer.accelerator.device,
            generation=TrlGeneration(trainer, ranks, log),
            scoring=TrlScoring(trainer, ranks),
            policy=TrlPolicy(trainer),
            weights=TrlWeights(trainer),
            loss=TrlLoss(trainer),
            loop=TrlLoop(trainer, ranks, log),
            log=log,
            trainer_info=TrainerInfo(trainer),
        )
