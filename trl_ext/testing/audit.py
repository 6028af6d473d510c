"""Trains, and looks through every batch for rows that should not be trained on."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass

from torch import Tensor

from trl_ext.api.host import PluginSummary
from trl_ext.api.types import Group, Rollout
from trl_ext.pipeline.batch import is_trainable
from trl_ext.rollouts.services import Services
from trl_ext.testing.training import get_pipeline, weight_update
from trl_ext.trainer import GRPOTrainer, get_session
from trl_ext.utils.patching import patch_attributes, record_results

Batch = tuple[Sequence[Group], Sequence[Group]]
"""The groups as they were drawn, and those that were trained on."""


@dataclass(frozen=True)
class AuditResult:
    update: Tensor
    idle_reasons: dict[str, str]
    """For each plugin that counted no effect, its reason."""
    active_plugins: set[str]
    """The plugins that counted an effect in most batches."""
    health_warnings: dict[str, str]
    """The core's warnings, by their subject."""
    setup_warnings: list[str]
    """What the plugins said in `setup`, each after its name."""
    bad_rollout: str | None
    """A written row that was cut short or wrongly ended, in words."""
    orphans: str | None
    """Rows that outlived their prompt, in words."""


def train_and_audit(trainer: GRPOTrainer) -> AuditResult:
    pipeline, services = get_pipeline(trainer), get_session(trainer).services
    early = [f"{name}: {message}" for name, run in pipeline.registry.runs.items() for message in sorted(run._warned)]
    batches: list[Batch] = []
    end_step = pipeline.end_step

    def keep_batch(trained: Sequence[Group]) -> None:
        batches.append((list(pipeline.sampled_groups), trained))
        end_step(trained)

    with (
        patch_attributes(pipeline, end_step=keep_batch, quiet=True),
        record_results(services, "generate") as generated,
        record_results(services, "sample") as played,
        redirect_stdout(io.StringIO()),
    ):
        update = weight_update(trainer)
    sampled = [row for rows in generated for row in rows]
    sampled += [row for groups in played for rows in groups for row in rows]
    sampled += [row for drawn, _ in batches for group in drawn for row in group.rollouts]
    return AuditResult(
        update=update,
        idle_reasons={outcome.plugin: outcome.idle_reason for outcome in trainer.outcomes if outcome.idle_reason},
        active_plugins={
            outcome.plugin for outcome in trainer.outcomes if 2 * _steps_with_effect(trainer, outcome) > len(batches)
        },
        health_warnings=dict(pipeline.health.warnings),
        setup_warnings=early,
        bad_rollout=_bad_row(batches, sampled, services),
        orphans=_orphans(batches, pipeline.batch_prompts),
    )


def _steps_with_effect(trainer: GRPOTrainer, outcome: PluginSummary) -> int:
    metrics = [f"{outcome.plugin}/{effect}" for effect in outcome.effects]
    return sum(any(entry.get(metric) for metric in metrics) for entry in trainer.state.log_history)


def _bad_row(batches: Sequence[Batch], sampled: Sequence[Rollout], services: Services) -> str | None:
    """The policy's own completions may end as they like. Any other must end as the policy ends a turn."""
    own = {row.completion_ids for row in sampled}
    for group in (group for _, trained in batches for group in trained):
        for row in group.rollouts:
            if row.completion_ids in own or not is_trainable(row):
                continue
            if not row.finished:
                return f"a row of {row.origin} is cut short ({row.text!r}). Leave out a text that does not fit."
            ending = services.writer.end_tokens(group.prompt, row.prompt_ids)
            if list(row.completion_ids[-len(ending) :]) != ending:
                return f"a row of {row.origin} does not end as the policy's turns do. Use run.rollout_from_text."
    return None


def _orphans(batches: Sequence[Batch], batch_prompts: int) -> str | None:
    """Added rows may stand in for a dropped prompt only where the batch has a place left for it."""
    for drawn, trained in batches:
        newest = max((row.step for group in drawn for row in group.rollouts), default=0)
        present = {group.prompt_id for group in trained if group.drawn}
        dropped = {group.prompt_id for group in drawn} - present
        left = [g for g in trained if g.prompt_id in dropped and any(row.step >= newest for row in g.rollouts)]
        if left and len(present | {group.prompt_id for group in left}) > batch_prompts:
            return f"rows of {left[0].rollouts[0].origin} outlive their dropped prompts, and overfill the batch."
    return None
