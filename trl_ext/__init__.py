"""Published reinforcement-learning methods for language models, as plugins on unmodified TRL.

The public API is the names below, and the modules `critics`, `kernels`, `prompts`, `rewards` and `testing`. Names are
imported on first use, so that the command line starts without loading torch or TRL.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trl_ext.terminal import sanitise_log_record as _make_printable

if TYPE_CHECKING:
    from trl_ext.adapter.backend.config import GRPOConfig
    from trl_ext.adapter.backend.trainer import GRPOTrainer
    from trl_ext.buffer import Buffer, BufferSize, EarlierRuns
    from trl_ext.episodes import Turn
    from trl_ext.errors import PluginError, UsageError
    from trl_ext.findings import Finding, History, Remedy
    from trl_ext.models import Divergence, Frozen, MovingAverage, Snapshot, TopK
    from trl_ext.plugin import Needs, Plugin, hookimpl
    from trl_ext.run import Run
    from trl_ext.types import Group, LogProbs, Prompt, Request, Rollout, Surrogate, Tokens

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

_HOMES = {
    "GRPOConfig": "trl_ext.adapter.backend.config",
    "GRPOTrainer": "trl_ext.adapter.backend.trainer",
    "Run": "trl_ext.run",
    "Turn": "trl_ext.episodes",
    **dict.fromkeys(["Buffer", "BufferSize", "EarlierRuns"], "trl_ext.buffer"),
    **dict.fromkeys(["PluginError", "UsageError"], "trl_ext.errors"),
    **dict.fromkeys(["Finding", "History", "Remedy"], "trl_ext.findings"),
    **dict.fromkeys(["Divergence", "Frozen", "MovingAverage", "Snapshot", "TopK"], "trl_ext.models"),
    **dict.fromkeys(["Needs", "Plugin", "hookimpl"], "trl_ext.plugin"),
    **dict.fromkeys(["Group", "LogProbs", "Prompt", "Request", "Rollout", "Surrogate", "Tokens"], "trl_ext.types"),
}

logging.getLogger("trl_ext").addFilter(_make_printable)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trl_ext' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
