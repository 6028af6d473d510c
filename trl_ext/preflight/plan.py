"""Sets up a run's plugins, rejects a run that cannot work, and chooses the training loop. No weights are needed.

Both the commands and `GRPOTrainer.__init__` call `plan_run`. `trl-ext train` therefore plans twice: first to fail
early, and again when it builds the trainer. A plan holds its warnings back, so that only one caller prints them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trl_ext.api.episodes import AgentSetup
from trl_ext.api.plugin import Plugin
from trl_ext.backend import fallback
from trl_ext.backend.weights import check_deepspeed_keeps_every_pass
from trl_ext.pipeline import requirements
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.utils.images import has_images


@dataclass(frozen=True)
class Plan:
    """What `plan_run` decided about a run."""

    pipeline: Pipeline
    """The plugins, after their `setup`. It goes unused if the run takes TRL's loop."""
    uses_trl_loop: bool
    """Whether TRL's loop runs in place of the pipeline. That happens only without plugins."""
    fallback_reason: str | None
    """The feature of the run that only TRL's loop supports, such as "images". None if there is no such feature."""
    has_rewards: bool
    """Whether the run has a reward function, or an environment with a reward."""
    warnings: list[str]
    """The warnings that are held back. Later checks of the pipeline, such as those of teachers, add to the list."""

    def log_warnings(self) -> None:
        """Log the warnings that were held back, on the first rank. From then on the pipeline logs its own warnings."""
        self.pipeline.on_warning = None
        while self.warnings:
            self.pipeline.warn(self.warnings.pop(0))


def plan_run(
    plugins: Mapping[str, Plugin],
    args: Any,
    dataset: Any,
    agent: AgentSetup,
    *,
    find_rewards: Callable[[bool], bool],
    fast: bool,
    generate_ahead: bool = False,
    subclass_override: str | None = None,
) -> Plan:
    """Check the plugins against one another, the settings and the data, and return the plan of the run.

    Args:
        plugins: The plugins by name, in recipe order.
        args: The `GRPOConfig`.
        dataset: The training set, or None if there is none or it was not loaded.
        agent: Whether the run has tools, an environment or a `rollout_func`.
        find_rewards: Returns whether the run has any reward. It is told whether some plugin learns without rewards,
            because the answer may require building an environment, which is worth its cost only in that case.
        fast: Whether any fast path is requested.
        generate_ahead: Whether each batch is to be sampled while the previous one trains.
        subclass_override: A description of a method of a trainer's subclass that only TRL's loop would respect.

    Raises:
        UsageError: If the run cannot work, or would learn nothing.
    """
    fallback.check_sampling_settings(args)
    fallback_reason = fallback.find_unsupported_setting(args) or subclass_override
    fallback.check_plugins_supported(plugins, fallback_reason)
    if generate_ahead:
        fallback.check_can_generate_ahead(args, agent, fallback_reason)
    needs_pipeline = bool(plugins) or generate_ahead
    if needs_pipeline:
        check_deepspeed_keeps_every_pass(args)
    elif dataset is not None and has_images(next(iter(dataset), {})):
        fallback_reason = "images"  # the pipeline would gain little: of the fast paths, only dead_rows takes images

    warnings: list[str] = []
    pipeline = Pipeline(plugins, args, dataset, agent, warnings.append, generate_ahead)
    registry = pipeline.registry
    has_rewards = find_rewards(bool(requirements.plugins_with_trait(registry, requirements.LEARNS_WITHOUT_REWARDS)))
    # A subclass in TRL's loop may compute its own advantages, and so may learn from groups of one rollout.
    if not (has_rewards and subclass_override):
        requirements.check_learning_signal(registry, args, has_rewards)

    uses_trl_loop = not needs_pipeline and bool(fallback_reason or not fast)
    return Plan(pipeline, uses_trl_loop, fallback_reason, has_rewards, warnings)
