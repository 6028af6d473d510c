"""TRL's GRPO trainer, with plugins."""

import inspect
import time
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from trl_ext.adapter import scores, seams, support
from trl_ext.adapter.driver import Driver
from trl_ext.adapter.forward import attention_for
from trl_ext.adapter.loss import Pass, pass_loss
from trl_ext.adapter.services import Services
from trl_ext.adapter.trial import tried
from trl_ext.engine import checkpoint, summary
from trl_ext.engine.discovery import PluginSpec, resolve
from trl_ext.engine.ledger import Outcome
from trl_ext.engine.pipeline import Pipeline
from trl_ext.errors import UsageError
from trl_ext.fast import paths
from trl_ext.patching import patched, recorded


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

    Once `train` starts, `fast_paths` says which are on. After it, `outcomes` holds the closing summary.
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
        dataset, config = given.get("train_dataset"), given.get("args")
        if isinstance(dataset, Sized) and not len(dataset):
            raise UsageError("The training set is empty. Check the file, the split and any filter.")
        if not given.get("environment_factory"):  # an environment adds a reward function of its own
            scores.correctness_index(scores.reward_names(given.get("reward_funcs")), correctness_reward)

        def plan(config: Any) -> tuple[Pipeline | None, str | None]:
            obstacle = support.unsupported(config, dataset, given) or support.own_order(type(self))
            support.refuse_plugins(self.plugins, obstacle)
            wanted = self.plugins or (self._fast and not obstacle)
            return Pipeline(self.plugins, config, dataset) if wanted else None, obstacle

        planned = None if config is None else plan(config)  # refuse what can be refused before the weights load
        super().__init__(*args, **kwargs)
        seams.check_attributes(self)
        pipeline, self._obstacle = planned or plan(self.args)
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
        self.choose_fast_paths()
        if self._driver is None:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        folder = self._last_checkpoint() if resume_from_checkpoint is True else resume_from_checkpoint or None
        self._restore(self._driver, None if folder is None else Path(folder))
        start = time.perf_counter()
        result = super().train(folder, *args, **kwargs)
        self.outcomes = [self._pipeline.ledger.outcome(name, time.perf_counter() - start) for name in self.plugins]
        if self.outcomes and self.accelerator.is_main_process:
            summary.show(self.outcomes)
        return result

    def choose_fast_paths(self) -> None:
        """Try the fast paths on the model, and set `fast_paths`. `train` does this by itself."""
        if not self._fast:
            return
        if self._obstacle:
            self.fast_paths = paths.FastPaths(dict.fromkeys(paths.NAMES, f"TRL's own loop handles {self._obstacle}"))
        else:
            self.fast_paths = tried(self, paths.allowed(self, self._pipeline, self._fast))
        for line in self.fast_paths.describe():
            self.accelerator.print(f"trl-ext: {line}")

    def _last_checkpoint(self) -> str:
        folder: str | None = get_last_checkpoint(self.args.output_dir) if Path(self.args.output_dir).is_dir() else None
        if folder is None:
            raise UsageError(f"There is no checkpoint in {self.args.output_dir} to resume from.")
        return folder

    def _restore(self, driver: Driver, folder: Path | None) -> None:
        pipeline = self._pipeline
        pipeline.rewind()
        if folder is None:
            driver.resume(0, None)
            return
        if not (folder / "trainer_state.json").is_file():
            raise UsageError(f"{folder} is not a whole checkpoint: it has no trainer_state.json. Name another.")
        step = transformers.TrainerState.load_from_json(folder / "trainer_state.json").global_step
        if checkpoint.exists(folder):
            driver.resume(step, checkpoint.load(folder, pipeline))
            return
        if self.plugins:
            pipeline.warn(f"{folder} holds no trl-ext state, so the plugins start afresh.")
        driver.resume(step, None)
        pipeline.batches = self._step // driver.block_steps
        for _ in range(pipeline.batches if pipeline.size else 0):
            pipeline.cursor.take(pipeline.batch_prompts)

    def get_train_dataloader(self) -> Any:
        """TRL's loader reads a whole generation batch for every micro-step. With the core's cursor it only counts."""
        if self._driver is None or self._pipeline.size is None:
            return super().get_train_dataloader()
        with patched(self, train_dataset=range(self._pipeline.size), data_collator=_no_rows):
            return super().get_train_dataloader()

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
        if "dead_rows" in self.fast_paths and self._driver.sampled_entropy is not None:
            entropies[logged:] = [self._driver.sampled_entropy]  # TRL saw only the live rows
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
        metrics, faults = self._pipeline.ledger.flush(self._services.ranks.gather) if self.plugins else ({}, [])
        if faults:
            raise self._pipeline.failure(*faults[0])
        for name, value in (metrics | {"step_time": self._current_train_step_time}).items():
            self._metrics["train"][name].append(value)
        self._current_train_step_time: float = 0.0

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

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._driver is not None and self.args.should_save:  # first, since TRL goes on to delete older checkpoints
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            checkpoint.save(folder, self._pipeline, self._driver.position())
        super()._save_checkpoint(model, trial)
