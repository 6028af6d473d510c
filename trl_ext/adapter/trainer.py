"""TRL's GRPO trainer, with plugins."""

import inspect
import logging
import time
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from trl_ext.adapter import guards, own_loop, resuming, scores, seams, support
from trl_ext.adapter.driver import Driver
from trl_ext.adapter.forward import attention_for
from trl_ext.adapter.loss import Pass, pass_loss
from trl_ext.adapter.services import Services
from trl_ext.adapter.stopping import Stopping
from trl_ext.adapter.trial import tried
from trl_ext.engine import checkpoint, summary
from trl_ext.engine.compatibility import check_size
from trl_ext.engine.discovery import PluginSpec, resolve
from trl_ext.engine.ledger import Outcome
from trl_ext.engine.pipeline import Pipeline
from trl_ext.errors import UsageError
from trl_ext.fast import paths
from trl_ext.patching import patched, recorded

logger = logging.getLogger("trl_ext")


def _no_rows(_: object) -> list[Any]:
    return []


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes every argument of `trl.GRPOTrainer`, and these:

    Args:
        plugins: In order, each a name, `{name: {option: value}}`, or a `Plugin`.
        fast: Whether to use the fast paths, or those to leave out, as in `{"group_sampler": False}`. If false and
            there are no plugins, this is TRL.
        correctness_reward: The name of the reward function that decides `Rollout.correct`; by default the first.
        correct_threshold: The score of that function from which a rollout is correct.

    Once `train` starts, `name in trainer.fast_paths` says whether a path is on. After it, `outcomes` holds the closing
    summary: for each `plugin`, its `effects`, `idle_reason` and `time_share`.
    """

    def __init__(
        self,
        *args: Any,
        plugins: Sequence[PluginSpec] | None = None,
        fast: paths.Fast = True,
        correctness_reward: str | None = None,
        correct_threshold: float = 1.0,
        **kwargs: Any,
    ) -> None:
        seams.check_methods()
        given = inspect.signature(trl.GRPOTrainer.__init__).bind(self, *args, **kwargs).arguments
        self.plugins = resolve(plugins)
        self.outcomes: list[Outcome] = []
        self.fast_paths, self._fast = paths.FastPaths(), fast if paths.wanted(fast) else False
        self._driver: Driver | None = None
        self._saved: Path | None = None
        self._hook_error: Exception | None = None
        self._resumed: Any = None
        dataset, config = given.get("train_dataset"), given.get("args")
        check_size(dataset if isinstance(dataset, Sized) else None, None)
        if not given.get("environment_factory"):  # an environment adds a reward function of its own
            scores.correctness_index(scores.reward_names(given.get("reward_funcs")), correctness_reward)

        def plan(config: Any) -> tuple[Pipeline | None, str | None]:
            obstacle = support.unsupported(config, dataset, given) or support.own_order(type(self))
            support.refuse_plugins(self.plugins, obstacle)
            if self.plugins or (self._fast and not obstacle):
                pipeline = Pipeline(self.plugins, config, dataset)
                shapers = dict.fromkeys(pipeline.hooks.owners("shape_requests"))
                support.refuse_plugins(shapers, given.get("rollout_func") and "a rollout_func")
                return pipeline, obstacle
            check_size(dataset, config)
            return None, obstacle

        planned = None if config is None else plan(config)  # refuse what can be refused before the weights load
        borrows = bool(planned and planned[0] and planned[0].uses_reference and not planned[0].args.beta)
        with patched(config, beta=1.0) if borrows else nullcontext():  # TRL keeps a reference only for a KL penalty
            super().__init__(*args, **kwargs)
        seams.check_attributes(self)
        self.beta = self.args.beta
        pipeline, self._obstacle = planned or plan(self.args)
        if not planned and pipeline and pipeline.uses_reference and not self.beta:
            raise UsageError("A plugin needs the reference model, which must be known early. Pass `args`.")
        names = scores.distinct(self.reward_func_names)
        weights = dict(zip(names, self.reward_weights.tolist(), strict=True))
        decider = names[scores.correctness_index(self.reward_func_names, correctness_reward)]
        self._services = Services(self, scores.Scorer(weights, decider, correct_threshold))
        if pipeline is not None:
            self.reward_func_names: list[str] = names
            self._attach(pipeline)

    def _attach(self, pipeline: Pipeline) -> None:
        self._pipeline: Pipeline = pipeline
        pipeline.services = self._services
        self._driver = Driver(self, pipeline, self._services)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if self._driver is not None and self.train_dataset is not self._pipeline.dataset:  # the user has swapped it
            self._attach(Pipeline(self.plugins, self.args, self.train_dataset))
        self._choose_fast_paths()
        folder = None
        if resume_from_checkpoint:
            folder, skipped = resuming.choose(resume_from_checkpoint, self.args.output_dir, self._services.ranks)
            for line in skipped:
                self._warn(f"{line} Resuming from {folder.name} instead.")
        self._restore(folder)
        start = time.perf_counter()
        with Stopping(self).watching():
            result = super().train(folder and str(folder), *args, **kwargs)
        self.outcomes = [self._pipeline.ledger.outcome(name, time.perf_counter() - start) for name in self.plugins]
        if self.outcomes and self.accelerator.is_main_process:
            summary.show(self.outcomes)
        return result

    def _choose_fast_paths(self) -> None:
        if not self._fast:
            return
        if self._obstacle:
            self.fast_paths = paths.FastPaths(dict.fromkeys(paths.NAMES, f"TRL's own loop handles {self._obstacle}"))
        else:
            self.fast_paths = tried(self, paths.allowed(self, self._pipeline, self._fast))
        for line in self.fast_paths.describe():
            self.accelerator.print(f"trl-ext: {line}")

    def _warn(self, message: str) -> None:
        if self.accelerator.is_main_process:
            logger.warning(message)

    def _restore(self, folder: Path | None) -> None:
        self._saved, self._hook_error = folder and folder.resolve(), None
        self._resumed = state = folder and transformers.TrainerState.load_from_json(folder / "trainer_state.json")
        if folder and self.args.sync_ref_model:
            self._warn("A checkpoint does not hold the reference model, so sync_ref_model starts it afresh.")
        if self._driver is not None:
            self._driver.restore(folder, state.global_step if state else 0)
        elif folder and (saved := checkpoint.load_own_loop(folder, self._warn)) and not own_loop.resume(self, saved):
            self._warn("The batch sizes or the ranks have changed, so a batch that was in use is generated again.")

    def get_train_dataloader(self) -> Any:
        """TRL's loader reads a whole generation batch for every micro-step. With the core's cursor it only counts."""
        if self._driver is None or self._pipeline.size is None:
            loader = super().get_train_dataloader()
            own_loop.skip_epochs(self, loader, int(self._resumed.epoch + 1e-9) if self._resumed else 0)
            return loader
        with patched(self, train_dataset=range(self._pipeline.size), data_collator=_no_rows):
            return super().get_train_dataloader()

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(*args, **kwargs)
        on_a_stream = self._resumed and not isinstance(self.train_dataset, Sized) and not self.args.ignore_data_skip
        return own_loop.stream_position(self._resumed, self.args) if on_a_stream else position

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Resumed from a run's last checkpoint, transformers would take one step more."""
        return (
            ([], None) if self.state.global_step >= self.state.max_steps else super().get_batch_samples(*args, **kwargs)
        )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """One micro-step, which here holds any number of forward and backward passes."""
        if self._driver is None:
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimiser swaps the weights
            self.optimizer.train()
        start = time.perf_counter()
        passes = self._driver.passes(inputs)
        loss = torch.zeros((), device=self.args.device)
        entropies = self._metrics["train"]["entropy"]
        logged = len(entropies)
        for work in passes:
            accumulating = nullcontext() if work is passes[-1] else self._accumulating(model)
            with accumulating, attention_for(self, model, self.fast_paths):
                loss += transformers.Trainer.training_step(self, model, work, num_items_in_batch)
        if (self.plugins or "dead_rows" in self.fast_paths) and self._driver.sampled_entropy is not None:
            entropies[logged:] = [self._driver.sampled_entropy]  # TRL saw only the tokens that were trained on
        self._step += 1
        self._current_train_step_time += time.perf_counter() - start
        if self.accelerator.sync_gradients:
            self._finish_step()
        return loss

    @contextmanager
    def _accumulating(self, model: Any) -> Iterator[None]:
        """Keep a pass from ending the optimiser step, if the training loop has not already done so."""
        state = self.accelerator.gradient_state
        if not state.sync_gradients:
            yield
            return
        with (
            patched(state, sync_gradients=False),
            nullcontext() if state.plugin_kwargs.get("sync_each_batch") else self.accelerator.no_sync(model),
        ):
            yield

    def _finish_step(self) -> None:
        if self.plugins:
            with self._services.together():
                if self._hook_error is not None:
                    raise self._hook_error
        metrics, faults = self._pipeline.ledger.flush(self._services.ranks.gather) if self.plugins else ({}, [])
        if faults:
            raise self._pipeline.failure(*faults[0])
        for name, value in (metrics | {"step_time": self._current_train_step_time}).items():
            self._metrics["train"][name].append(value)
        self._current_train_step_time: float = 0.0
        if self._pipeline.whole_loss_owners:  # TRL's surrogate reached no row, and a 0 would read as "never clipped"
            for name in [name for name in self._metrics["train"] if name.startswith(("clip_ratio/", "cispo_"))]:
                del self._metrics["train"][name]

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        if self._driver is not None or not self.model.training:
            return super()._generate_and_score_completions(inputs)
        with recorded(self, "_generate") as generated:  # in TRL's own loop no service counts the tokens
            batch = super()._generate_and_score_completions(inputs)
        self._services.spent["generated_tokens"] += sum(self._services.ranks.gather([sum(map(len, generated[0][1]))]))
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if isinstance(generation_batch, Pass):
            return generation_batch
        return super()._prepare_inputs(generation_batch)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, Pass):
            return pass_loss(self, self._pipeline, model, inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        with guards.checked_rollouts(self):
            return super()._generate(*args, **kwargs)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._generate_single_turn(*args, **kwargs)
        if self.use_vllm and not self.tools:  # with tools, ranks differ in their calls
            with self._services.together():
                guards.refuse_empty(result[0], "vLLM", "The prompt may fill its context: raise the maximum length.")
        return result

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        return guards.checked_rewards(self, partial(super()._calculate_rewards, *args, **kwargs))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}").resolve()
        if folder == self._saved:  # writing it again would put the only good checkpoint at risk
            return
        position = own_loop.position(self) if self._driver is None else self._driver.position()

        def ours() -> None:
            if self.args.should_save:
                checkpoint.save(folder, self._pipeline if self._driver else None, position)

        resuming.save_whole(self, folder, ours, partial(super()._save_checkpoint, model, trial))
        self._saved = folder
