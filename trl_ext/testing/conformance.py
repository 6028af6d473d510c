"""`check_plugin`: the properties that every plugin must have, checked on short runs of the real trainer."""

import io
import random
import tempfile
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from pydantic import BaseModel
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_ext.api.host import MetricsTracker
from trl_ext.api.plugin import Plugin
from trl_ext.api.types import Tokens
from trl_ext.errors import UsageError, describe_unknown
from trl_ext.pipeline.hooks import PluginSpec, resolve_plugins
from trl_ext.testing.advisories import ADVISORIES, Advisories
from trl_ext.testing.short_runs import SETTINGS, STEP_COUNTS, make_short_run, reward_settings
from trl_ext.testing.training import get_pipeline, relative_error, run_on_two_ranks, weight_update, weights
from trl_ext.utils.patching import patch_attributes

CHECKS = (
    "trains",
    "has_effect",
    "deterministic",
    "resumes",
    "odd_groups",
    "no_host_sync",
    "micro_batches",
    "two_ranks",
)
_ODD_SCORES: dict[str, Sequence[float | None]] = {
    "all right": [1.0],
    "all wrong": [0.0],
    "unscorable": [None],
    "partly unscorable": [None, 1.0, 0.0],
}
_TOKEN_HOOKS = ("token_weights", "objective")


def check_plugin(plugin: PluginSpec, *, prompts: Any = None, skip: Collection[str] = (), **settings: Any) -> None:
    """Run the conformance checks on a plugin, and raise an AssertionError that names the first check that fails.

    | check | passes if the plugin |
    |---|---|
    | `trains` | finishes a run with finite weights |
    | `has_effect` | gives a different update from plain GRPO, and the end-of-run summary reports an effect |
    | `deterministic` | gives the same update in a second run, whatever the state of the global random generators |
    | `resumes` | reaches the same weights from a checkpoint, whether that was saved between batches or within one |
    | `odd_groups` | handles groups that are all right, all wrong, all unscorable or partly unscorable |
    | `no_host_sync` | causes no host sync, and mixes in no CPU tensors, in `token_weights` and `objective` |
    | `micro_batches` | gives the same update with micro-batches of half the size, if its `token_scope` promises that |
    | `two_ranks` | gives the same update on two ranks as on one |

    The checks below only give a `UserWarning`, and so does `no_host_sync` for `token_weights` with batch scope. To turn
    these warnings into errors, run pytest with `-W error::UserWarning`.

    | check | passes if the plugin |
    |---|---|
    | `graded_rewards` | trains on a judge's scores and on negative scores, or sets `Needs.verdicts` |
    | `advantage_scale` | gives no advantage over 50 times GRPO's largest, on those scores or with a tiny extra reward |
    | `whole_rows` | injects no rollout that is truncated, or that does not end as the chat template ends a turn |
    | `beside_a_filter` | passes `check_pair` with a plugin that drops zero-variance groups and samples others |
    | `tool_results` | gives the same update when the tools' results are longer, or is refused on episodes |

    Each run has 10 steps: five batches, each used twice. A batch has three prompts with four rollouts of up to four
    tokens. The dataset has six prompts, with the columns `answer`, `solution` and `difficulty`. One prompt is always
    solved, one never, one only at first, and the others a third of the time. If the plugin's defaults assume a longer
    run, give it smaller options.

    Args:
        plugin: A name, `{name: options}` or an instance. Each run gets its own copy.
        prompts: As for `make_trainer`, in place of the six prompts.
        skip: The names of checks to leave out. `trains` always runs.
        settings: As for `make_trainer`. With `episodes=True`, the rollouts are episodes of up to three turns, with turn
            rewards and states.

    `two_ranks` starts processes, so a script must call this function under `if __name__ == "__main__":`.
    """
    __tracebackhide__ = True  # for pytest
    if unknown_checks := sorted(set(skip) - {*CHECKS, *ADVISORIES}):
        raise UsageError(describe_unknown("check", unknown_checks[0], (*CHECKS, *ADVISORIES)))
    (name,) = resolve_plugins([plugin])
    with tempfile.TemporaryDirectory() as folder:
        checks = _Checks(plugin, prompts, settings, Path(folder))
        for check in (check for check in CHECKS if check not in skip or check == "trains"):
            try:
                with redirect_stdout(io.StringIO()):
                    problem = getattr(checks, check)()
            except Exception as error:
                raise AssertionError(f"{name} fails the check {check!r}: {str(error).strip()}") from error
            if problem:
                raise AssertionError(f"{name} fails the check {check!r}: {problem}")
    advisories = Advisories(plugin, partial(make_short_run, prompts=prompts, **settings))
    for check in (check for check in ADVISORIES if check not in skip):
        try:
            problem = getattr(advisories, check)()
        except Exception as error:  # an advisory check only warns, even if the plugin raises
            problem = str(error).strip()
        if problem:
            warnings.warn(f"{name} fails the check {check!r}: {problem}", stacklevel=2)


class _Checks:
    """The required checks, one method for each name in `CHECKS`. Each returns a problem or None, or raises.

    `trains` must run first, because the other checks compare with its run, the baseline.
    """

    def __init__(self, plugin: PluginSpec, prompts: Any, settings: Mapping[str, Any], folder: Path) -> None:
        self._plugin, self._settings, self._folder = plugin, settings, folder
        self._build_trainer: Callable[..., Any] = partial(make_short_run, prompts=prompts, **settings)

    def trains(self) -> str | None:
        """Train the baseline run, with two checkpoints, and check that its weights are finite."""
        self._baseline = self._build_trainer(
            [self._plugin], output_dir=self._folder, save_strategy="steps", save_steps=1
        )
        saver = _SaveTwoMiddleSteps()
        self._baseline.add_callback(saver)
        self._update, self._checkpoint_steps = weight_update(self._baseline), saver.steps
        return None if self._update.isfinite().all() else "some weights are no longer finite."

    def has_effect(self) -> str | None:
        """Check that the plugin changes the update, and that it counts an effect."""
        # Compare with a plugin that does nothing, so that rollouts are partitioned into steps in the same way.
        if not relative_error(self._update, weight_update(self._build_trainer([Plugin()]))) > 1e-3:
            reason = get_pipeline(self._baseline).metrics.idle_reasons.get(self._baseline.outcomes[0].plugin)
            because = f" Its own explanation: {reason}." if reason else ""
            return f"the update is plain GRPO's.{because} Give it options or settings that act within a few steps."
        if self._baseline.outcomes[0].idle_reason:
            return "it changes the update, but the closing summary would say that it did not. Call run.count."
        return None

    def deterministic(self) -> str | None:
        """Check that the update stays the same when the hooks see other global random states."""
        trainer = self._build_trainer([self._plugin])
        hooks = get_pipeline(trainer).registry.hooks
        call = hooks.call

        def with_other_seeds(*arguments: Any) -> Any:
            samples_with_torch = "group_sampler" not in trainer.fast_paths and "generate" not in vars(trainer.model)
            with _reseed_global_generators(also_torch=not samples_with_torch):
                return call(*arguments)

        with patch_attributes(hooks, call=with_other_seeds):
            same = torch.equal(weight_update(trainer), self._update)
        fix = "Take randomness from run.rng or run.noise, and keep state on the instance."
        return None if same else f"a second run gave a different update. {fix}"

    def resumes(self) -> str | None:
        """Check that resuming from each of the baseline's checkpoints gives the same weights and effect counts."""
        for step in self._checkpoint_steps:
            resumed = self._build_trainer([self._plugin])
            resumed.train(resume_from_checkpoint=self._folder / f"checkpoint-{step}")
            same_effects = resumed.outcomes[0].effects == self._baseline.outcomes[0].effects
            if not (same_effects and torch.equal(weights(resumed.model), weights(self._baseline.model))):
                return (
                    f"the run differs when it is resumed at step {step}. Save all of the plugin's state in state_dict."
                )
        return (
            None if len(self._checkpoint_steps) == 2 else "the run is too short to be resumed twice. Raise max_steps."
        )

    def odd_groups(self) -> str | None:
        """Check that the weights stay finite with each pattern of rewards in `_ODD_SCORES`."""
        for description, scores in _ODD_SCORES.items():
            try:
                update = weight_update(
                    self._build_trainer([self._plugin], max_steps=3, **reward_settings(partial(_cycle_scores, scores)))
                )
            except Exception as error:
                raise RuntimeError(f"on groups that are {description}: {error}") from error
            if not update.isfinite().all():
                return f"on groups that are {description}, some weights are no longer finite."
        return None

    def no_host_sync(self) -> None:
        """Check that the token hooks run on the meta device, where reading a value raises an error."""
        pipeline = get_pipeline(self._baseline)
        ((name, needs),) = pipeline.registry.needs.items()
        hooks = [hook for hook in _TOKEN_HOOKS if pipeline.plugins_with(hook)]
        weighs_whole_batch = needs.token_scope == "batch" and "token_weights" in hooks
        if weighs_whole_batch:
            hooks.remove("token_weights")
        if hooks:
            self._train_with_meta_calls(hooks)
        if weighs_whole_batch:
            try:
                self._train_with_meta_calls(["token_weights"])
            except Exception as error:  # for token weights with batch scope, this check only warns
                warnings.warn(f"{name} fails the check 'no_host_sync': {str(error).strip()}", stacklevel=3)

    def _train_with_meta_calls(self, hooks: Collection[str]) -> None:
        """Train, and precede each call of these hooks with the same call on the meta device."""
        trainer = self._build_trainer([self._plugin])
        pipeline = get_pipeline(trainer)
        call, (plugin,) = pipeline.registry.hooks.call, pipeline.registry.plugins.values()
        from_setup = tree_leaves(plugin.__pydantic_private__)

        def call_on_meta_first(name: str, hook: str, arguments: Mapping[str, Any]) -> Any:
            if hook in hooks:
                with _on_meta_device(pipeline, name, arguments["tokens"], from_setup) as tokens:
                    call(name, hook, {**arguments, "tokens": tokens})
            return call(name, hook, arguments)

        with patch_attributes(pipeline.registry.hooks, call=call_on_meta_first):
            trainer.train()

    def micro_batches(self) -> str | None:
        """Check that halving the micro-batch size leaves the update unchanged, where it should."""
        pipeline, settings = get_pipeline(self._baseline), SETTINGS | dict(self._settings)
        (needs,), size = pipeline.registry.needs.values(), pipeline.args.per_device_train_batch_size
        may_differ = needs.token_scope == "micro_batch" or pipeline.args.loss_type == "bnpo"
        if may_differ or size % 2 or not any(map(pipeline.plugins_with, _TOKEN_HOOKS)):
            return None
        doubled = {key: 2 * settings[key] for key in settings.keys() & STEP_COUNTS}
        if self._matches_baseline(
            weight_update(self._build_trainer([self._plugin], per_device_train_batch_size=size // 2, **doubled))
        ):
            return None
        return "a token hook depends on which rollouts share a micro-batch. Take such statistics in start_update."

    def two_ranks(self) -> str | None:
        """Check that both of two ranks get the baseline's update."""
        trainer, plugin = self._build_trainer, self._plugin
        by_value = [*_walk_values([plugin, self._settings]), *resolve_plugins([plugin]).values()]
        first, second = run_on_two_ranks(partial(_update_on_a_rank, trainer, plugin), by_value)
        if torch.equal(first, second) and self._matches_baseline(first):
            return None
        return "two ranks give a different update from one. Do not depend on the rank, or change state in a token hook."

    def _matches_baseline(self, update: Tensor) -> bool:
        """Return whether an update equals the baseline's, up to rounding."""
        return bool((update - self._update).norm() <= 1e-4 * self._update.norm())


class _SaveTwoMiddleSteps(transformers.TrainerCallback):  # type: ignore[misc]
    """Saves checkpoints only at two consecutive steps in mid-run: one between batches, and one within a batch."""

    def __init__(self) -> None:
        self.steps: list[int] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        control.should_save = step - state.max_steps // 2 in (0, 1) and step < state.max_steps
        if control.should_save:
            self.steps.append(step)


def _update_on_a_rank(build: Callable[..., Any], plugin: PluginSpec) -> Tensor:
    """Train as one of two ranks, and return the update."""
    return weight_update(build([plugin], ranks=2))


def _cycle_scores(scores: Sequence[float | None], completions: Sequence[Any], **_: Any) -> list[float | None]:
    """Reward the completions with `scores`, repeated as often as needed."""
    return [scores[i % len(scores)] for i in range(len(completions))]


def _walk_values(value: Any) -> Iterator[Any]:
    """Yield a value and, recursively, everything in its options, items or partial function."""
    yield value
    parts = vars(value) if isinstance(value, BaseModel) else [value.func] if isinstance(value, partial) else value
    for part in parts.values() if isinstance(parts, Mapping) else parts if isinstance(parts, list | tuple) else ():
        yield from _walk_values(part)


@contextmanager
def _reseed_global_generators(also_torch: bool) -> Iterator[None]:
    """Within the block, give the global random generators of Python, NumPy and optionally torch another state.

    The trainer seeds these generators, so a plugin that uses them would otherwise look deterministic.
    """
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed = zlib.crc32(states[2].numpy().tobytes())
    random.seed(seed)
    np.random.seed(seed)
    if also_torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if also_torch:
            torch.set_rng_state(states[2])


@contextmanager
def _on_meta_device(pipeline: Any, name: str, tokens: Tokens, from_setup: Sequence[Any]) -> Iterator[Tokens]:
    """Yield the tokens on the meta device, and move the plugin's tensors there within the block.

    Reading a value on that device raises an error. The tensors in `from_setup` stay where they are, as they would on a
    GPU. Metrics that are logged within the block are discarded.
    """

    def move_to_meta(x: Tensor) -> Tensor:
        return x if any(x is kept for kept in from_setup) else x.detach().to("meta").requires_grad_(x.requires_grad)

    to_meta = partial(tree_map_only, Tensor, move_to_meta)
    private = pipeline.registry.plugins[name].__pydantic_private__ or {}
    before = dict(private)
    private.update(to_meta(before))
    metrics = MetricsTracker()
    metrics.on_micro_batch = pipeline.metrics.on_micro_batch
    try:
        with patch_attributes(pipeline, metrics=metrics):
            yield replace(tokens, **to_meta({f.name: getattr(tokens, f.name) for f in fields(tokens)}))
    except (RuntimeError, TypeError) as error:
        raise RuntimeError(
            f"it would wait for a GPU, or mix it with the CPU ({str(error).splitlines()[0]}). Use torch.where in place "
            "of .item(), `if` and boolean indexing, and make tensors on tokens.mask.device."
        ) from error
    finally:
        private.update(before)
