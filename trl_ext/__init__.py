"""Published reinforcement-learning methods for language models, as plugins on unmodified TRL.

The public API is the names below, and the modules `critics`, `kernels`, `prompts`, `rewards` and `testing`. Names are
imported on first use, so that the command line starts without loading torch or TRL.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trl_ext.utils.text import sanitise_log_record as _sanitise_log_record

if TYPE_CHECKING:
    from trl_ext.api.episodes import Turn
    from trl_ext.api.plugin import (
        Divergence,
        Finding,
        Frozen,
        History,
        MovingAverage,
        Needs,
        Plugin,
        Remedy,
        Snapshot,
        TopK,
        hookimpl,
    )
    from trl_ext.api.run import Run
    from trl_ext.api.types import Group, LogProbs, Prompt, Request, Rollout, Surrogate, Tokens
    from trl_ext.backend.trl_api import GRPOConfig
    from trl_ext.buffer import Buffer, BufferSize, EarlierRuns
    from trl_ext.errors import PluginError, UsageError
    from trl_ext.trainer import GRPOTrainer

__all__ = [
    "Buffer",
    "BufferSize",
    "Divergence",
    "EarlierRuns",
    "Finding",
    "Frozen",
    "GRPOConfig",
    "GRPOTrainer",
    "Group",
    "History",
    "LogProbs",
    "MovingAverage",
    "Needs",
    "Plugin",
    "PluginError",
    "Prompt",
    "Remedy",
    "Request",
    "Rollout",
    "Run",
    "Snapshot",
    "Surrogate",
    "Tokens",
    "TopK",
    "Turn",
    "UsageError",
    "hookimpl",
]

_MODULE_BY_NAME = {
    "GRPOConfig": "trl_ext.backend.trl_api",
    "GRPOTrainer": "trl_ext.trainer",
    "Run": "trl_ext.api.run",
    "Turn": "trl_ext.api.episodes",
    **dict.fromkeys(["Buffer", "BufferSize", "EarlierRuns"], "trl_ext.buffer"),
    **dict.fromkeys(["PluginError", "UsageError"], "trl_ext.errors"),
    **dict.fromkeys(["Finding", "History", "Remedy"], "trl_ext.api.plugin"),
    **dict.fromkeys(["Divergence", "Frozen", "MovingAverage", "Snapshot", "TopK"], "trl_ext.api.plugin"),
    **dict.fromkeys(["Needs", "Plugin", "hookimpl"], "trl_ext.api.plugin"),
    **dict.fromkeys(["Group", "LogProbs", "Prompt", "Request", "Rollout", "Surrogate", "Tokens"], "trl_ext.api.types"),
}

logging.getLogger("trl_ext").addFilter(_sanitise_log_record)


def __getattr__(name: str) -> Any:
    """Import a public name on first use."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'trl_ext' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
