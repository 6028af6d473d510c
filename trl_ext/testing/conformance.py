"""What must hold for any plugin, checked on short runs of the real trainer."""

import copy
import io
import random
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_ext.engine.discovery import PluginSpec, resolve
from trl_ext.engine.ledger import Ledger
from trl_ext.errors import UsageError, unknown
from trl_ext.patching import patched
from trl_ext.plugin import Plugin
from trl_ext.testing.ranks import on_two_ranks
from trl_ext.testing.training import make_trainer, relative_error, weight_update, weights
from trl_ext.types import Tokens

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
_STEP_COUNTS = {"gradient_accumulation_steps", "steps_per_generation"}
_TOKEN_HOOKS = ("token_weights", "objective")
ROWS = [
    {"prompt": "q" * (i % 3 + 1) + str(i), "answer": "y", "solution": f"y{i}", "difficulty": i // 2} for i in range(6)
]
_SETTINGS = {
    "max_completion_length": 4,
    "per_device_train_batch_size": 6,
    "gradient_accumulation_steps": 2,
    "num_iterations": 2,
    "max_steps": 10,
    "learning_rate": 0.02,
}


def check_plugin(plugin: PluginSpec, *, prompts: Any = None, skip: Collection[str] = (), **settings: Any) -> None:
    """Raise an AssertionError that names the first check which the plugin fails.

    | check | the plugin |
    |---|---|
    | `trains` | finishes a run, with finite weights |
    | `has_effect` | gives another update than plain GRPO, and says so with `run.count` |
    | `deterministic` | gives the same update again, whatever the global random generators hold |
    | `resumes` | reaches the same weights from a checkpoint, both between batches and within one |
    | `odd_groups` | survives groups that are all right, all wrong, all unscorable, or partly so |
    | `no_host_sync` | reads no value back from the device in `token_weights` or `objective`, nor mixes in CPU tensors |
    | `micro_batches` | gives the same update on micro-batches of half the size, if its `token_scope` promises that |
    | `two_ranks` | gives the update of one rank on two |

    A run is 10 steps: five batches, each used twice, of three prompts with four rollouts of up to four tokens. The six
    prompts have the columns `answer`, `solution` and `difficulty`. One is always solved, one never, one only at first,
    and the others a third of the time. If the plugin's defaults assume a longer run, give it smaller options.

    `plugin` is a name, `{name: options}` or an instance, of which each run gets a copy. `prompts` and `settings` are
    as for `make_trainer`, and `skip` names checks to leave out. `two_ranks` starts processes, so a script must call
    this under `if __name__ == "__main__":`.
    """
    __tracebackhide__ = True  # for pytest
    for check in set(skip) - set(CHECKS):
        raise UsageError(unknown("check", check, CHECKS))
    (name,) = resolve([plugin])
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


def short_run(plugins: Sequence[PluginSpec], prompts: Any = None, ranks: int = 1, **settings: Any) -> Any:
    """The trainer that the checks use."""
    settings = _SETTINGS | {"reward_funcs": _mixed} | settings
    for key in settings.keys() & _STEP_COUNTS:
        settings[key], odd = divmod(settings[key], ranks)
        if odd:
            raise UsageError(f"two ranks cannot share an odd {key}.")
    if "model" in settings:
        settings["model"] = copy.deepcopy(settings["model"])
    prompts = datasets.Dataset.from_list(ROWS) if prompts is None else prompts
    return make_trainer(prompts, plugins=copy.deepcopy(list(plugins)), **settings)


def _mixed(prompts: Sequence[Any], completions: Sequence[Any], trainer_state: Any, **_: Any) -> list[float]:
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    in_six = {"q0": 6, "qqq2": 0 if trainer_state.global_step else 6, "q3": 0}
    pairs = zip(prompts, texts, strict=True)
    return [float(text[:1] == "y" or zlib.crc32(text.encode()) % 6 < in_six.get(str(p), 2)) for p, text in pairs]


class _Trial:
    """Each check returns what is wrong, if anything is."""

    def __init__(self, plugin: PluginSpec, prompts: Any, settings: Mapping[str, Any], folder: Path) -> None:
        self._plugin, self._settings, self._folder = plugin, settings, folder
        self._trainer: Callable[..., Any] = partial(short_run, prompts=prompts, **settings)

    def trains(self) -> str | None:
        self._whole = self._trainer([self._plugin], output_dir=self._folder, save_strategy="steps", save_steps=1)
        save, self._stops = self._whole._save_checkpoint, list[int]()

        def save_at_stops(*args: Any, **kwargs: Any) -> None:
            state = self._whole.state
            if state.global_step - state.max_steps // 2 in (0, 1) and state.global_step < state.max_steps:
                self._stops.append(state.global_step)
                save(*args, **kwargs)

        with patched(self._whole, _save_checkpoint=save_at_stops):
            self._update = weight_update(self._whole)
        return None if self._update.isfinite().all() else "some weights are no longer finite."

    def has_effect(self) -> str | None:
        # With a plugin that does nothing, rows are dealt into steps as they are with any other.
        if not relative_error(self._update, weight_update(self._trainer([Plugin()]))) > 1e-3:
            reason = self._whole._pipeline.ledger.idle_reasons.get(self._whole.outcomes[0].plugin)
            because = f" Its own explanation: {reason}." if reason else ""
            return f"the update is plain GRPO's.{because} Give it options or settings that act within a few steps."
        if self._whole.outcomes[0].idle_reason:
            return "it changes the update, but the closing summary would say that it did not. Call run.count."
        return None

    def deterministic(self) -> str | None:
        trainer = self._trainer([self._plugin])
        hooks = trainer._pipeline.hooks
        call = hooks.call

        def with_other_seeds(*arguments: Any) -> Any:
            samples_with_torch = "group_sampler" not in trainer.fast_paths and "generate" not in vars(trainer.model)
            with _other_seeds(also_torch=not samples_with_torch):
                return call(*arguments)

        with patched(hooks, call=with_other_seeds):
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
            reward = {"reward_funcs": partial(_in_turn, scores), "reward_weights": None, "correctness_reward": None}
            try:
                update = weight_update(self._trainer([self._plugin], max_steps=3, correct_threshold=1.0, **reward))
            except Exception as error:
                raise RuntimeError(f"on groups that are {words}: {error}") from error
            if not update.isfinite().all():
                return f"on groups that are {words}, some weights are no longer finite."
        return None

    def no_host_sync(self) -> None:
        trainer = self._trainer([self._plugin])
        pipeline = trainer._pipeline
        call, (plugin,) = pipeline.hooks.call, pipeline.plugins.values()
        from_setup = tree_leaves(plugin.__pydantic_private__)

        def also_without_values(name: str, hook: str, arguments: Mapping[str, Any]) -> Any:
            if pipeline.ledger.on_micro_batch:
                with _on_meta_device(pipeline, name, arguments["tokens"], from_setup) as tokens:
                    call(name, hook, {**arguments, "tokens": tokens})
            return call(name, hook, arguments)

        if any(map(pipeline.hooks.owners, _TOKEN_HOOKS)):
            with patched(pipeline.hooks, call=also_without_values):
                trainer.train()

    def micro_batches(self) -> str | None:
        pipeline, settings = self._whole._pipeline, _SETTINGS | dict(self._settings)
        (needs,), size = pipeline.needs.values(), pipeline.args.per_device_train_batch_size
        may_differ = needs.token_scope == "micro_batch" or pipeline.args.loss_type == "bnpo"
        if may_differ or size % 2 or not any(map(pipeline.hooks.owners, _TOKEN_HOOKS)):
            return None
        doubled = {key: 2 * settings[key] for key in settings.keys() & _STEP_COUNTS}
        if self._is_the_update(
            weight_update(self._trainer([self._plugin], per_device_train_batch_size=size // 2, **doubled))
        ):
            return None
        return "a token hook depends on which rows share a micro-batch. Take such statistics in start_update."

    def two_ranks(self) -> str | None:
        trainer, plugin = self._trainer, self._plugin
        sent = [*_leaves([plugin, self._settings]), *resolve([plugin]).values()]
        first, second = on_two_ranks(partial(_update_on_a_rank, trainer, plugin), sent)
        if torch.equal(first, second) and self._is_the_update(first):
            return None
        return "two ranks give another update than one. Depend on no rank, and change no state in a token hook."

    def _is_the_update(self, update: Tensor) -> bool:
        return bool((update - self._update).norm() <= 1e-4 * self._update.norm())


def _update_on_a_rank(trainer: Any, plugin: PluginSpec) -> Tensor:
    return weight_update(trainer([plugin], ranks=2))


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
    private = pipeline.plugins[name].__pydantic_private__ or {}
    before = dict(private)
    private.update(to_meta(before))
    ledger = Ledger()
    ledger.on_micro_batch = True
    try:
        with patched(pipeline, ledger=ledger):
            yield replace(tokens, **to_meta({f.name: getattr(tokens, f.name) for f in fields(tokens)}))
    except (RuntimeError, TypeError) as error:
        raise RuntimeError(
            f"it would wait for a GPU, or mix it with the CPU ({str(error).splitlines()[0]}). Use torch.where in place "
            "of .item(), `if` and boolean indexing, and make tensors on tokens.mask.device."
        ) from error
    finally:
        private.update(before)
