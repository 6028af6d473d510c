"""What must hold for any plugin, checked on short runs of the real trainer."""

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
    """Raise an AssertionError that names the first check which the plugin fails.

    | check | the plugin |
    |---|---|
    | `trains` | finishes a run, with finite weights |
    | `has_effect` | gives another update than plain GRPO, and the closing summary says so |
    | `deterministic` | gives the same update again, whatever the global random generators hold |
    | `resumes` | reaches the same weights from a checkpoint, both between batches and within one |
    | `odd_groups` | survives groups that are all right, all wrong, all unscorable, or partly so |
    | `no_host_sync` | reads no value back from the device in `token_weights` or `objective`, nor mixes in CPU tensors |
    | `micro_batches` | gives the same update on micro-batches of half the size, if its `token_scope` promises that |
    | `two_ranks` | gives the update of one rank on two |

    The checks below only give a `UserWarning`, as does `no_host_sync` for token weights of batch scope. To make them
    errors, run pytest with `-W error::UserWarning`.

    | check | the plugin |
    |---|---|
    | `graded_rewards` | trains on a judge's scores and on negative ones, or has `Needs.verdicts` |
    | `advantage_scale` | gives no advantage over 50 times any of plain GRPO's, there or beside a small second reward |
    | `whole_rows` | trains on no written row that is cut short, or that does not end as the chat template ends a turn |
    | `beside_a_filter` | passes `check_pair` beside a plugin that drops flat groups and draws others |
    | `tool_results` | gives the same update on episodes whose tools' results are longer, or is refused on episodes |

    A run is 10 steps: five batches, each used twice, of three prompts with four rollouts of up to four tokens. The six
    prompts have the columns `answer`, `solution` and `difficulty`. One is always solved, one never, one only at first,
    and the others a third of the time. If the plugin's defaults assume a longer run, give it smaller options.
    With the setting `episodes=True`, the rollouts are episodes of up to three turns, with turn rewards and states.

    `plugin` is a name, `{name: options}` or an instance, of which each run gets a copy. `prompts` and `settings` are
    as for `make_trainer`, and `skip` names checks to leave out. `two_ranks` starts processes, so a script must call
    this under `if __name__ == "__main__":`.
    """
    __tracebackhide__ = True  # for pytest
    if strays := sorted(set(skip) - {*CHECKS, *ADVISORIES}):
        raise UsageError(describe_unknown("check", strays[0], (*CHECKS, *ADVISORIES)))
    (name,) = resolve_plugins([plugin])
    with tempfile.TemporaryDirectory() as folder:
        trial = _Trial(plugin, prompts, settings, Path(folder))
        for check in (check for check in CHECKS if check not in skip or check == "trains"):
            try:
                with redirect_stdout(io.StringIO()):
                    fault = getattr(trial, check)()
            except Exception as error:
                raise AssertionError(f"{name} fails the check {check!r}: {str(error).strip()}") from error
            if fault:
                raise AssertionError(f"{name} fails the check {check!r}: {fault}")
    advisories = Advisories(plugin, partial(make_short_run, prompts=prompts, **settings))
    for check in (check for check in ADVISORIES if check not in skip):
        try:
            fault = getattr(advisories, check)()
        except Exception as error:  # the plugin's own, which must not fail a test that used to pass
            fault = str(error).strip()
        if fault:
            warnings.warn(f"{name} fails the check {check!r}: {fault}", stacklevel=2)


class _Trial:
    """Each check returns what is wrong, if anything is."""

    def __init__(self, plugin: PluginSpec, prompts: Any, settings: Mapping[str, Any], folder: Path) -> None:
        self._plugin, self._settings, self._folder = plugin, settings, folder
        self._trainer: Callable[..., Any] = partial(make_short_run, prompts=prompts, **settings)

    def trains(self) -> str | None:
        self._whole = self._trainer([self._plugin], output_dir=self._folder, save_strategy="steps", save_steps=1)
        stops = _SavesInTheMiddle()
        self._whole.add_callback(stops)
        self._update, self._stops = weight_update(self._whole), stops.steps
        return None if self._update.isfinite().all() else "some weights are no longer finite."

    def has_effect(self) -> str | None:
        # With a plugin that does nothing, rows are dealt into steps as they are with any other.
        if not relative_error(self._update, weight_update(self._trainer([Plugin()]))) > 1e-3:
            reason = get_pipeline(self._whole).metrics.idle_reasons.get(self._whole.outcomes[0].plugin)
            because = f" Its own explanation: {reason}." if reason else ""
            return f"the update is plain GRPO's.{because} Give it options or settings that act within a few steps."
        if self._whole.outcomes[0].idle_reason:
            return "it changes the update, but the closing summary would say that it did not. Call run.count."
        return None

    def deterministic(self) -> str | None:
        trainer = self._trainer([self._plugin])
        hooks = get_pipeline(trainer).registry.hooks
        call = hooks.call

        def with_other_seeds(*arguments: Any) -> Any:
            samples_with_torch = "group_sampler" not in trainer.fast_paths and "generate" not in vars(trainer.model)
            with _other_seeds(also_torch=not samples_with_torch):
                return call(*arguments)

        with patch_attributes(hooks, call=with_other_seeds):
            same = torch.equal(weight_update(trainer), self._update)
        cure = "Take randomness from run.rng or run.noise, and keep state on the instance."
        return None if same else f"a second run gave another update. {cure}"

    def resumes(self) -> str | None:
        for step in self._stops:
            resumed = self._trainer([self._plugin])
            resumed.train(resume_from_checkpoint=self._folder / f"checkpoint-{step}")
            same_effects = resumed.outcomes[0].effects == self._whole.outcomes[0].effects
            if not (same_effects and torch.equal(weights(resumed.model), weights(self._whole.model))):
                return f"resumed at step {step}, the run goes otherwise. Save all of its state in state_dict."
        return None if len(self._stops) == 2 else "the run is too short to be resumed twice. Raise max_steps."

    def odd_groups(self) -> str | None:
        for words, scores in _ODD_SCORES.items():
            try:
                update = weight_update(
                    self._trainer([self._plugin], max_steps=3, **reward_settings(partial(_in_turn, scores)))
                )
            except Exception as error:
                raise RuntimeError(f"on groups that are {words}: {error}") from error
            if not update.isfinite().all():
                return f"on groups that are {words}, some weights are no longer finite."
        return None

    def no_host_sync(self) -> None:
        pipeline = get_pipeline(self._whole)
        ((name, needs),) = pipeline.registry.needs.items()
        hooks = [hook for hook in _TOKEN_HOOKS if pipeline.plugins_with(hook)]
        weighs_whole_batch = needs.token_scope == "batch" and "token_weights" in hooks
        if weighs_whole_batch:
            hooks.remove("token_weights")
        if hooks:
            self._train_also_without_values(hooks)
        if weighs_whole_batch:
            try:
                self._train_also_without_values(["token_weights"])
            except Exception as error:  # the first release let such a plugin pass, so its tests must not fail now
                warnings.warn(f"{name} fails the check 'no_host_sync': {str(error).strip()}", stacklevel=3)

    def _train_also_without_values(self, hooks: Collection[str]) -> None:
        """Train, and make each call of these hooks on the meta device first."""
        trainer = self._trainer([self._plugin])
        pipeline = get_pipeline(trainer)
        call, (plugin,) = pipeline.registry.hooks.call, pipeline.registry.plugins.values()
        from_setup = tree_leaves(plugin.__pydantic_private__)

        def also_without_values(name: str, hook: str, arguments: Mapping[str, Any]) -> Any:
            if hook in hooks:
                with _on_meta_device(pipeline, name, arguments["tokens"], from_setup) as tokens:
                    call(name, hook, {**arguments, "tokens": tokens})
            return call(name, hook, arguments)

        with patch_attributes(pipeline.registry.hooks, call=also_without_values):
            trainer.train()

    def micro_batches(self) -> str | None:
        pipeline, settings = get_pipeline(self._whole), SETTINGS | dict(self._settings)
        (needs,), size = pipeline.registry.needs.values(), pipeline.args.per_device_train_batch_size
        may_differ = needs.token_scope == "micro_batch" or pipeline.args.loss_type == "bnpo"
        if may_differ or size % 2 or not any(map(pipeline.plugins_with, _TOKEN_HOOKS)):
            return None
        doubled = {key: 2 * settings[key] for key in settings.keys() & STEP_COUNTS}
        if self._is_the_update(
            weight_update(self._trainer([self._plugin], per_device_train_batch_size=size // 2, **doubled))
        ):
            return None
        return "a token hook depends on which rows share a micro-batch. Take such statistics in start_update."

    def two_ranks(self) -> str | None:
        trainer, plugin = self._trainer, self._plugin
        sent = [*_leaves([plugin, self._settings]), *resolve_plugins([plugin]).values()]
        first, second = run_on_two_ranks(partial(_update_on_a_rank, trainer, plugin), sent)
        if torch.equal(first, second) and self._is_the_update(first):
            return None
        return "two ranks give another update than one. Depend on no rank, and change no state in a token hook."

    def _is_the_update(self, update: Tensor) -> bool:
        return bool((update - self._update).norm() <= 1e-4 * self._update.norm())


class _SavesInTheMiddle(transformers.TrainerCallback):  # type: ignore[misc]
    """Of the checkpoints that are due, keeps those of two steps in a row: one between batches, and one within one."""

    def __init__(self) -> None:
        self.steps: list[int] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        control.should_save = step - state.max_steps // 2 in (0, 1) and step < state.max_steps
        if control.should_save:
            self.steps.append(step)


def _update_on_a_rank(build: Callable[..., Any], plugin: PluginSpec) -> Tensor:
    return weight_update(build([plugin], ranks=2))


def _in_turn(scores: Sequence[float | None], completions: Sequence[Any], **_: Any) -> list[float | None]:
    return [scores[i % len(scores)] for i in range(len(completions))]


def _leaves(value: Any) -> Iterator[Any]:
    """The value, and all that it holds as options or settings."""
    yield value
    parts = vars(value) if isinstance(value, BaseModel) else [value.func] if isinstance(value, partial) else value
    for part in parts.values() if isinstance(parts, Mapping) else parts if isinstance(parts, list | tuple) else ():
        yield from _leaves(part)


@contextmanager
def _other_seeds(also_torch: bool) -> Iterator[None]:
    """The trainer seeds the global generators, so a plugin that used them would look repeatable."""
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
    """The tokens, and the tensors that the plugin has made since `setup`, on a device where any read raises."""

    def moved(x: Tensor) -> Tensor:
        return x if any(x is kept for kept in from_setup) else x.detach().to("meta").requires_grad_(x.requires_grad)

    to_meta = partial(tree_map_only, Tensor, moved)
    private = pipeline.registry.plugins[name].__pydantic_private__ or {}
    before = dict(private)
    private.update(to_meta(before))
    ledger = MetricsTracker()
    ledger.on_micro_batch = pipeline.metrics.on_micro_batch
    try:
        with patch_attributes(pipeline, metrics=ledger):
            yield replace(tokens, **to_meta({f.name: getattr(tokens, f.name) for f in fields(tokens)}))
    except (RuntimeError, TypeError) as error:
        raise RuntimeError(
            f"it would wait for a GPU, or mix it with the CPU ({str(error).splitlines()[0]}). Use torch.where in place "
            "of .item(), `if` and boolean indexing, and make tensors on tokens.mask.device."
        ) from error
    finally:
        private.update(before)
