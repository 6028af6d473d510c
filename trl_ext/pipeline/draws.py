"""The records of a batch's first draw, which with `generate_ahead` is requested while the previous batch trains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trl_ext.api.types import Group, Request

PLANNING_HOOKS = ("count_prompts", "filter_prompts", "select_prompts", "shape_requests")
"""The hooks that decide what a batch samples."""


class BatchStart(NamedTuple):
    """Where in the run a batch begins."""

    step: int
    """The number of optimiser steps that have been taken by then."""
    progress: float
    """`step` as a fraction of the run's total steps."""
    streamed: Sequence[Mapping[str, Any]] | None = None
    """For a streamed dataset, the batch's dataset rows. Otherwise the pipeline selects the prompts."""


class Draw(NamedTuple):
    """The prompts of one round of sampling, and how their rollouts are to be sampled."""

    groups: list[Group]
    """Groups that have no rollouts yet."""
    requests: list[list[Request]] | None
    """One request for each rollout of each group, if a plugin has a `shape_requests` hook."""


@dataclass(frozen=True)
class DrawAhead:
    """The first draw of the next batch, on which the vLLM server is at work."""

    count: int
    """The number of prompts that the batch is to have."""
    draw: Draw
    in_flight: Sequence[Any]
    """What `Services.request_groups` returned."""
    sampled_groups: list[Group]
    extra_steps: list[Any]
    snapshots: list[str]
    """This and the two fields above hold what the planning hooks asked for, and belongs to the next batch."""
    plugin_states: dict[str, Any]
    """The state that each plugin with a planning hook had before that hook was called, for checkpoints."""
