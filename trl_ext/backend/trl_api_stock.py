"""The parts of TRL that other layers use as they are. Only the adapter imports TRL itself."""

from trl import (
    DatasetMixtureConfig,
    ModelConfig,
    get_peft_config,
    get_quantization_config,
    rewards,
)
from trl import GRPOConfig as TrlGRPOConfig
from trl import GRPOTrainer as TrlGRPOTrainer
from trl.scripts.grpo import GRPOScriptArguments
from trl.trainer.utils import get_callable_name

__all__ = [
    "DatasetMixtureConfig",
    "GRPOScriptArguments",
    "ModelConfig",
    "TrlGRPOConfig",
    "TrlGRPOTrainer",
    "get_callable_name",
    "get_peft_config",
    "get_quantization_config",
    "rewards",
]
