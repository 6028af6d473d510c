"""The short runs that the conformance checks use, their reward functions, and an audit of what they trained on."""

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

STEP_COUNTS = {"gradient_accumulation_steps", "steps_per_generation"}
"""The settings that count micro-steps. Dividing them by the number of ranks keeps the batch the same."""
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
Batch = tuple[Sequence[Group], Sequence[Group]]
"""One batch's groups as they were sampled, and as they were trained on."""


def make_short_run(
    plugins: Sequence[PluginSpec], prompts: Any = None, ranks: int = 1, episodes: bool = False, **settings: Any
) -> Any:
    """Return the trainer for a short run, with its own copies of the plugins and the model.

    Args:
        prompts: As for `make_trainer`. The default is `ROWS`.
        ranks: The number of ranks that will train. The batch is the same for any number.
        episodes: Whether the rollouts are episodes in `EvenTotalEnvironment`.
        settings: As for `make_trainer`. They override `SETTINGS`.
    """
    settings = SETTINGS | {"reward_funcs": mixed_reward} | (episode_settings() if episodes else {}) | settings
    for key in settings.keys() & STEP_COUNTS:
        settings[key], odd = divmod(settings[key], ranks)
        if odd:
            raise UsageError(f"two ranks cannot share an odd {key}. Make it even, or skip the check 'two_ranks'.")
    if "model" in settings:
        settings["model"] = copy.deepcopy(settings["model"])
    return make_trainer(ROWS if prompts is None else prompts, plugins=copy.deepcopy(list(plugins)), **settings)


class EvenTotalEnvironment:
    """The environment of the short runs. Its state is a total, and each call that makes the total even earns 0.5."""

    padding = ""
    """Text that is appended to each tool result."""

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
    """Return settings with which the model samples episodes of up to three turns, well within the length limit."""
    policy = {"model": build_with_reference(tool_calling_model), "processing_class": tool_calling_tokenizer()}
    limits = {"max_tool_calling_iterations": 2, "max_completion_length": 400}
    clipping = {"max_grad_norm": 1.0}  # one large step would undo the model's habit of ending its turns
    return policy | limits | clipping | {"environment_factory": EvenTotalEnvironment}


def reward_settings(*reward_funcs: Any, correct_threshold: float = 1.0) -> dict[str, Any]:
    """Return settings that replace the run's reward functions, and reset the settings that depend on them."""
    others = {"reward_weights": None, "correctness_reward": None, "correct_threshold": correct_threshold}
    return {"reward_funcs": list(reward_funcs)} | others


def mixed_reward(prompts: Sequence[Any], completions: Sequence[Any], trainer_state: Any, **_: Any) -> list[float]:
    """Reward so that one prompt is always solved, one never, one only at first, and the others a third of the time."""
    successes_in_six = {"q0": 6, "qqq2": 0 if trainer_state.global_step else 6, "q3": 0}
    pairs = zip(map(question_of, prompts), _extract_texts(completions), strict=True)
    return [
        float(text[:1] == "y" or zlib.crc32(text.encode()) % 6 < successes_in_six.get(question, 2))
        for question, text in pairs
    ]


def hard_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """Reward only the dataset's own solutions, so that the policy always fails."""
    return [float(text in {row["solution"] for row in ROWS}) for text in _extract_texts(completions)]


def graded_reward(low: float, high: float, completions: Sequence[Any], **_: Any) -> list[float]:
    """Imitate a judge, with scores spread evenly from `low` to `high`.

    A completion that starts with "y" gets `high`.
    """
    fractions = [1.0 if text[:1] == "y" else zlib.crc32(text.encode()) % 10 / 9 for text in _extract_texts(completions)]
    return [low + (high - low) * fraction for fraction in fractions]


def _extract_texts(completions: Sequence[Any]) -> list[str]:
    """Return the text that the policy wrote in each completion."""
    return [c if isinstance(c, str) else "".join(map(_extract_policy_text, c)) for c in completions]


def _extract_policy_text(message: Mapping[str, Any]) -> str:
    """Return what the policy wrote in a message, including its calls' arguments. A tool's result gives ""."""
    if message["role"] != "assistant":
        return ""
    calls = [str(entry["function"]["arguments"]) for entry in message.get("tool_calls") or ()]
    return "".join([message.get("content") or "", *calls])


@dataclass(frozen=True)
class AuditResult:
    """What happened in one short run."""

    update: Tensor
    idle_reasons: dict[str, str]
    """For each plugin that counted no effect, the reason."""
    active_plugins: set[str]
    """The plugins that counted an effect in most batches."""
    health_warnings: dict[str, str]
    """The warnings of the health checks, by topic."""
    setup_warnings: list[str]
    """The warnings that plugins gave in `setup`, each prefixed with the plugin's name."""
    bad_rollout: str | None
    """Describes an injected rollout that was truncated or did not end as a turn should, if there was one."""
    orphans: str | None
    """Describes injected rollouts that overfilled a batch after their prompt was dropped, if there were any."""


def train_and_audit(trainer: GRPOTrainer) -> AuditResult:
    """Train, and check every batch for rollouts that should not have been trained on."""
    pipeline, services = get_pipeline(trainer), get_session(trainer).services
    setup_warnings = [
        f"{name}: {message}" for name, run in pipeline.registry.runs.items() for message in sorted(run._warned)
    ]
    batches: list[Batch] = []
    end_step = pipeline.end_step

    def keep_batch(trained: Sequence[Group]) -> None:
        batches.append((list(pipeline.sampled_groups), trained))
        end_step(trained)

    with (
        patch_attributes(pipeline, end_step=keep_batch, warn=lambda message: None),
        record_results(services, "generate") as generated,
        record_results(services, "sample") as episodes,
        redirect_stdout(io.StringIO()),
    ):
        update = weight_update(trainer)
    sampled = [rollout for rollouts in generated for rollout in rollouts]
    sampled += [rollout for groups in episodes for rollouts in groups for rollout in rollouts]
    sampled += [rollout for drawn, _ in batches for group in drawn for rollout in group.rollouts]
    return AuditResult(
        update=update,
        idle_reasons={outcome.plugin: outcome.idle_reason for outcome in trainer.outcomes if outcome.idle_reason},
        active_plugins={
            outcome.plugin
            for outcome in trainer.outcomes
            if 2 * _count_steps_with_effect(trainer, outcome) > len(batches)
        },
        health_warnings=dict(pipeline.health.warnings),
        setup_warnings=setup_warnings,
        bad_rollout=_find_bad_rollout(batches, sampled, services),
        orphans=_find_orphans(batches, pipeline.batch_prompts),
    )


def _count_steps_with_effect(trainer: GRPOTrainer, summary: PluginSummary) -> int:
    """Return the number of logged steps in which the plugin counted an effect."""
    metrics = [f"{summary.plugin}/{effect}" for effect in summary.effects]
    return sum(any(entry.get(metric) for metric in metrics) for entry in trainer.state.log_history)


def _find_bad_rollout(batches: Sequence[Batch], sampled: Sequence[Rollout], services: Services) -> str | None:
    """Describe the first trainable injected rollout that does not end as the policy ends a turn, or return None.

    Completions that the policy sampled may end in any way.
    """
    sampled_ids = {rollout.completion_ids for rollout in sampled}
    for group in (group for _, trained in batches for group in trained):
        for rollout in group.rollouts:
            if rollout.completion_ids in sampled_ids or not is_trainable(rollout):
                continue
            if not rollout.finished:
                return (
                    f"a rollout from {rollout.origin} is cut short ({rollout.text!r}). "
                    "Leave out a text that does not fit."
                )
            ending = services.writer.end_tokens(group.prompt, rollout.prompt_ids)
            if list(rollout.completion_ids[-len(ending) :]) != ending:
                return (
                    f"a rollout from {rollout.origin} does not end as the policy's turns do. Use run.rollout_from_text."
                )
    return None


def _find_orphans(batches: Sequence[Batch], batch_prompts: int) -> str | None:
    """Describe the first batch that is overfilled by new rollouts for a dropped prompt, or return None.

    Injected rollouts may take the place of a dropped prompt only if the batch has room for that prompt.
    """
    for drawn, trained in batches:
        newest = max((rollout.step for group in drawn for rollout in group.rollouts), default=0)
        present = {group.prompt_id for group in trained if group.drawn}
        dropped = {group.prompt_id for group in drawn} - present
        orphans = [
            g for g in trained if g.prompt_id in dropped and any(rollout.step >= newest for rollout in g.rollouts)
        ]
        if orphans and len(present | {group.prompt_id for group in orphans}) > batch_prompts:
            return (
                f"rollouts from {orphans[0].rollouts[0].origin} outlive their dropped prompts, and overfill the batch."
            )
    return None
