"""Trains, and looks through every batch for rows that should not be trained on.

The short runs on which the conformance checks are made, and the rewards that they use.
"""

import copy
import io
import zlib
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trl_ext.api.host import PluginSummary
from trl_ext.api.types import Group, Rollout
from trl_ext.errors import UsageError
from trl_ext.pipeline.batch import is_trainable
from trl_ext.pipeline.hooks import PluginSpec
from trl_ext.prompts import question_of
from trl_ext.rollouts.services import Services
from trl_ext.testing.agents import tool_calling_model, tool_calling_tokenizer
from trl_ext.testing.training import build_with_reference, get_pipeline, make_trainer, weight_update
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
        patch_attributes(pipeline, end_step=keep_batch, warn=lambda message: None),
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


STEP_COUNTS = {"gradient_accumulation_steps", "steps_per_generation"}
ROWS = [
    {"prompt": "q" * (i % 3 + 1) + str(i), "answer": "y", "solution": f"y{i}", "difficulty": i // 2} for i in range(6)
]
SETTINGS = {
    "max_completion_length": 4,
    "per_device_train_batch_size": 6,
    "gradient_accumulation_steps": 2,
    "num_iterations": 2,
    "max_steps": 10,
    "learning_rate": 0.02,
}


class EvenTotalEnvironment:
    """The environment of the short runs. The state is a total, and each call that makes it even earns a half."""

    padding = ""
    """Ends each result."""

    def reset(self, **row: Any) -> None:
        self.turn_state, self.reward_so_far = 0, 0.0

    def add(self, n: int) -> str:
        """Add to the total.

        Args:
            n: What to add.
        """
        self.turn_state += n
        self.reward_so_far += 0.5 * (self.turn_state % 2 == 0)
        return f"{self.turn_state}{self.padding}"


def episode_settings() -> dict[str, Any]:
    """The settings under which the model samples episodes of up to three turns, far within the length limit."""
    policy = {"model": build_with_reference(tool_calling_model), "processing_class": tool_calling_tokenizer()}
    limits = {"max_tool_calling_iterations": 2, "max_completion_length": 400}
    clipping = {"max_grad_norm": 1.0}  # one large step would undo the model's habit of ending its turns
    return policy | limits | clipping | {"environment_factory": EvenTotalEnvironment}


def make_short_run(
    plugins: Sequence[PluginSpec], prompts: Any = None, ranks: int = 1, episodes: bool = False, **settings: Any
) -> Any:
    """The trainer that the checks use."""
    settings = SETTINGS | {"reward_funcs": mixed} | (episode_settings() if episodes else {}) | settings
    for key in settings.keys() & STEP_COUNTS:
        settings[key], odd = divmod(settings[key], ranks)
        if odd:
            raise UsageError(f"two ranks cannot share an odd {key}.")
    if "model" in settings:
        settings["model"] = copy.deepcopy(settings["model"])
    return make_trainer(ROWS if prompts is None else prompts, plugins=copy.deepcopy(list(plugins)), **settings)


def reward_settings(*reward_funcs: Any, correct_threshold: float = 1.0) -> dict[str, Any]:
    """The settings that put these rewards in the place of any others."""
    others = {"reward_weights": None, "correctness_reward": None, "correct_threshold": correct_threshold}
    return {"reward_funcs": list(reward_funcs)} | others


def mixed(prompts: Sequence[Any], completions: Sequence[Any], trainer_state: Any, **_: Any) -> list[float]:
    """One prompt is always solved, one never, one only at first, and the others a third of the time."""
    in_six = {"q0": 6, "qqq2": 0 if trainer_state.global_step else 6, "q3": 0}
    pairs = zip(map(question_of, prompts), _texts(completions), strict=True)
    return [float(text[:1] == "y" or zlib.crc32(text.encode()) % 6 < in_six.get(asked, 2)) for asked, text in pairs]


def hard(completions: Sequence[Any], **_: Any) -> list[float]:
    """Only the dataset's solutions are right."""
    return [float(text in {row["solution"] for row in ROWS}) for text in _texts(completions)]


def graded(low: float, high: float, completions: Sequence[Any], **_: Any) -> list[float]:
    """A judge's scores, spread evenly over that range. What starts with the answer gets the highest."""
    shares = [1.0 if text[:1] == "y" else zlib.crc32(text.encode()) % 10 / 9 for text in _texts(completions)]
    return [low + (high - low) * share for share in shares]


def _texts(completions: Sequence[Any]) -> list[str]:
    return [c if isinstance(c, str) else "".join(map(_written, c)) for c in completions]


def _written(message: Mapping[str, Any]) -> str:
    """What the policy wrote in a message, with the arguments of its calls. A tool's result counts for nothing."""
    if message["role"] != "assistant":
        return ""
    calls = [str(entry["function"]["arguments"]) for entry in message.get("tool_calls") or ()]
    return "".join([message.get("content") or "", *calls])
