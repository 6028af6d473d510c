"""TRL's GRPO trainer, with plugins. Each override hands TRL's work to the `Session`, or guards it."""

import inspect
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import transformers
import trl
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from trl_ext.api.episodes import AgentSetup
from trl_ext.api.host import PluginSummary
from trl_ext.backend import fallback, loop, policy, reward_funcs, tools, trl_api, uploads
from trl_ext.backend.facade import Backend
from trl_ext.backend.loop import PendingLoss
from trl_ext.backend.multi_turn import TURN_PROMPTS_FIELD, guard_rollout_func
from trl_ext.backend.reward_funcs import RewardGuard, get_reward_names
from trl_ext.backend.trl_api import GenerateResult, TurnResult, default_config
from trl_ext.backend.weights import (
    keep_4bit_model_trainable,
    load_renamed_weights,
    make_hub_kernels_optional,
    make_pissa_reproducible,
    prepare_fsdp_optimizer_for_saving,
)
from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.fast import paths
from trl_ext.pipeline.compatibility import check_dataset_size
from trl_ext.pipeline.hooks import PluginSpec, resolve_plugins
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.preflight import teachers
from trl_ext.preflight.plan import plan_run
from trl_ext.rollouts.scorer import RewardAggregator, find_correctness_index
from trl_ext.training.output_dir import OutputDir
from trl_ext.training.recorder import RunRecorder
from trl_ext.training.session import Session
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.redaction import redact_secrets, remember_secrets


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes every argument of `trl.GRPOTrainer`, and these:

    Args:
        plugins: In order, each a name, `{name: {option: value}}`, or a `Plugin`.
        fast: Whether to use the fast paths, or those to leave out, as in `{"group_sampler": False}`. If false and
            there are no plugins, this is TRL.
        correctness_reward: The name of the reward function that decides `Rollout.correct`; by default the first.
        correct_threshold: The score of that function from which a rollout is correct.
        tool_timeout: The seconds that one call of a tool may take, by default 120. A later one gives its episode
            an error to read.
        overwrite_output_dir: Whether `train` may replace an earlier run in `output_dir`. Otherwise it refuses to.

    Once `train` starts, `name in trainer.fast_paths` says whether a path is on. After it, `outcomes` holds the closing
    summary: for each `plugin`, its `effects`, `idle_reason` and `time_share`.
    """

    def __init__(
        self,
        *args: Any,
        plugins: Sequence[PluginSpec] | None = None,
        fast: paths.FastSetting = True,
        correctness_reward: str | None = None,
        correct_threshold: float = 1.0,
        tool_timeout: float | None = None,
        overwrite_output_dir: bool = False,
        **kwargs: Any,
    ) -> None:
        # Refuse what can be refused before the weights load.
        trl_api.check_trl_methods()
        tools.check_tool_timeout(tool_timeout)
        call = inspect.signature(trl.GRPOTrainer.__init__).bind(self, *args, **kwargs)
        given = call.arguments
        self.plugins = resolve_plugins(plugins)
        self._overridden = fallback.find_overridden_methods(self, GRPOTrainer)
        self._resumed: Any = None
        self._overwrite = overwrite_output_dir
        self._recorded_in: Path | None = None
        fast = fast if paths.requested_fast_paths(fast) else False
        dataset = given.get("train_dataset")
        check_dataset_size(dataset if isinstance(dataset, Sized) else None, None)
        if not given.get("environment_factory"):  # an environment adds a reward function of its own
            find_correctness_index(get_reward_names(given.get("reward_funcs")), correctness_reward)
        config = given["args"] = given.get("args") or default_config(given["model"])
        remember_secrets([config, *self.plugins.values()])
        _verify_models(given)
        plan = plan_run(
            self.plugins,
            config,
            dataset,
            AgentSetup.from_arguments(given),
            find_rewards=partial(fallback.has_rewards, given),
            fast=bool(fast),
            subclass_override=self._subclass_obstacle(),
        )
        pipeline, fallback_reason = None if plan.uses_trl_loop else plan.pipeline, plan.fallback_reason
        teachers.check_for_trainer(pipeline, given)
        plan.log_warnings()
        if not plan.has_rewards:  # TRL insists on a reward function
            given["reward_funcs"], config.reward_weights = [fallback.placeholder_reward], None

        make_hub_kernels_optional()
        if given.get("peft_config") is not None:
            given["peft_config"] = make_pissa_reproducible(given["peft_config"])
        with _reference_as_planned(config, pipeline):
            super().__init__(*call.args[1:], **call.kwargs)
        trl_api.check_trl_attributes(self)
        keep_4bit_model_trainable(self.model)
        self.beta = self.args.beta

        if fallback.uses_tensor_parallelism(self):  # a model that was sharded as it loaded shows this only now
            fallback.check_plugins_supported(self.plugins, fallback.TENSOR_PARALLELISM)
            pipeline, fallback_reason = None, fallback.TENSOR_PARALLELISM

        backend = Backend.from_trainer(self)
        self._generation, self._loop = backend.generation, backend.loop
        weights = backend.scoring.weights
        decider = list(weights)[find_correctness_index(self.reward_func_names, correctness_reward)]
        scorer = RewardAggregator(weights, decider, correct_threshold, is_user_chosen=correctness_reward is not None)
        if pipeline is not None:
            self.reward_func_names: list[str] = list(weights)
        self._reward_watch = RewardGuard(self, backend.log.warn)
        self._tool_guard = tools.ToolGuard(self, backend.log, tool_timeout)
        self._session = Session(backend, scorer, fast, pipeline, fallback_reason)

    @property
    def fast_paths(self) -> paths.FastPaths:
        return self._session.forward.paths

    @property
    def outcomes(self) -> list[PluginSummary]:
        return self._session.outcomes

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._respect_overrides()
        with (
            uploads.redact_settings(self),
            self._recorded(resume_from_checkpoint),
            self._session.training_context(resume_from_checkpoint) as folder,
        ):
            self._resumed = folder and transformers.TrainerState.load_from_json(folder / "trainer_state.json")
            return super().train(folder and str(folder), *args, **kwargs)

    @contextmanager
    def _recorded(self, resume: str | Path | bool | None) -> Iterator[None]:
        """Lock and keep a run folder, unless a recipe's job already does."""
        if any(isinstance(callback, RunRecorder) for callback in self.callback_handler.callbacks):
            yield
            return
        path, model_name = Path(self.args.output_dir), getattr(self.model, "name_or_path", "")
        output = OutputDir(path, resume, model_name, self._overwrite, has_own_records=path == self._recorded_in)
        with output.claim(self._session.backend.ranks) as make_room:
            recording = RunRecorder(self._session, output, make_room)
            self.add_callback(recording)
            try:
                yield
            finally:
                self.pop_callback(recording)
                self._recorded_in = path if recording.owns_folder else self._recorded_in
            recording.finish()
        recording.show_findings()

    # What is saved and uploaded

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL's card, and then the plugins."""
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            card = Path(self.args.output_dir, "README.md")
            text = card.read_text(encoding="utf-8") + (uploads.model_card_section(self.plugins) if self.plugins else "")
            card.write_text(redact_secrets(text), encoding="utf-8")

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with uploads.redact_settings(self):
            super().save_model(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Upload the model, its tokenizer and its card, and nothing else that `output_dir` holds."""
        with uploads.upload_only_the_model(self):
            return super().push_to_hub(*args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with uploads.upload_only_the_model(self):
            super()._push_from_checkpoint(checkpoint_folder)

    # Subclasses

    def _subclass_obstacle(self) -> str | None:
        """Without plugins, any override of what the engine replaces sends the run to TRL's own loop."""
        if self.plugins:
            return fallback.find_unsupported_override(self, GRPOTrainer)
        return f"a subclass's own {self._overridden[0]}" if self._overridden else None

    def _respect_overrides(self) -> None:
        """Methods may also have been replaced on the instance, since it was built."""
        self._overridden = fallback.find_overridden_methods(self, GRPOTrainer)
        if obstacle := self._subclass_obstacle():
            fallback.check_plugins_supported(self.plugins, obstacle)
            self._session.fall_back_to_trl_loop(obstacle)
        for name in self._overridden:
            if self.plugins and name not in (fallback.GENERATION_METHOD, fallback.FORWARD_METHOD):
                self._session.backend.log.warn(
                    f"With plugins, a subclass's own {name} gets the core's batches and not TRL's, so what it changes "
                    "may be lost or distorted. Make that change in a plugin (docs/porting.md)."
                )

    # The data, and resuming in it

    def get_train_dataloader(self) -> Any:
        """TRL's loader reads a whole generation batch for every micro-step. With the engine's cursor it only counts."""
        pipeline = self._session.pipeline
        if pipeline is not None and pipeline.dataset_size is not None:
            with patch_attributes(self, train_dataset=range(pipeline.dataset_size), data_collator=_no_rows):
                return super().get_train_dataloader()
        return super().get_train_dataloader()

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(*args, **kwargs)
        on_a_stream = self._resumed and not isinstance(self.train_dataset, Sized) and not self.args.ignore_data_skip
        return loop.find_stream_position(self._resumed, self.args) if on_a_stream else position

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Resumed from a run's last checkpoint, transformers would take one step more."""
        if self.state.global_step >= self.state.max_steps:
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with load_renamed_weights(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        with self._session.backend.ranks.propagate_errors():
            manifest.verify_model(self.state.best_model_checkpoint)
        with load_renamed_weights(self, self.state.best_model_checkpoint):
            super()._load_best_model()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}").resolve()
        if folder == self._session.last_checkpoint:  # writing it again would put the only good checkpoint at risk
            return
        prepare_fsdp_optimizer_for_saving(self)
        self._loop.save_complete_checkpoint(folder, self._session.save, partial(super()._save_checkpoint, model, trial))
        self._session.last_checkpoint = folder

    def log(self, *args: Any, **kwargs: Any) -> None:
        fallback.drop_empty_metrics(self)
        with uploads.redact_settings(self), uploads.escape_printed_completions():
            super().log(*args, **kwargs)

    # A micro-step

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """One micro-step, which in the engine holds any number of forward and backward passes."""
        driver = self._session.step_runner
        if driver is None:
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimiser swaps the weights
            self.optimizer.train()
        self._session.before_micro_step()
        start = time.perf_counter()
        loss = driver.run_micro_step(model, inputs)
        self._step += 1
        self._current_train_step_time += time.perf_counter() - start
        if self.accelerator.sync_gradients:
            self._metrics["train"]["step_time"].append(self._current_train_step_time)
            self._current_train_step_time: float = 0.0
        return loss

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if isinstance(generation_batch, PendingLoss):
            return generation_batch
        return super()._prepare_inputs(generation_batch)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, PendingLoss):
            return inputs.compute(model)
        with policy.gather_head_with_fsdp(self.accelerator.unwrap_model(model)):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's evaluation loss has no KL penalty if a snapshot has taken the place of its reference model."""
        pipeline = self._session.pipeline
        with patch_attributes(self, beta=0.0) if pipeline and pipeline.models.reference_key else nullcontext():
            return super().prediction_step(*args, **kwargs)

    # Generation and scoring. These run in TRL's own loop too. backend/generation.py shows how they call one another.

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        with (
            self._reward_watch.drawing(len(inputs)),
            self._generation.open_context() as context,
            context.guard_resets(),
        ):
            batch = super()._generate_and_score_completions(inputs)
        context.record_batch(batch)
        if self._session.step_runner is None and self.model.training and context.generated is not None:
            self._finish_trl_loop_generation(context.generated)
        return batch

    def _finish_trl_loop_generation(self, generated: GenerateResult) -> None:
        """Check a batch of TRL's own loop, and count its tokens."""
        if TURN_PROMPTS_FIELD in generated.extra_fields:
            raise UsageError(f"TRL's own loop would ignore rollout_func's {TURN_PROMPTS_FIELD}. Name a plugin.")
        masks = generated.tool_mask
        lengths = map(len, generated.completion_ids) if masks is None else map(sum, masks)
        self._session.count_trl_loop_tokens(sum(lengths))

    def _generate(self, prompts: Any) -> GenerateResult:
        context = self._generation.context_for("_generate")
        prompts = context.start_generation(prompts)
        with guard_rollout_func(self), context.cache_decoded_texts():
            result = GenerateResult(*super()._generate(prompts))
        self._reward_watch.thoughts.record_prompts(result.prompt_ids)
        return context.finish_generation(self._generation.drop_unusable_logps(result))

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> TurnResult:
        context = self._generation.context_for("_generate_single_turn")
        if context.given_turn is not None:
            return context.given_turn
        if self.environment_factories:  # resets may differ within a group, and a vLLM server would get only the first
            num_generations = 1
        with context.start_turn(prompt_ids, images) as to_sample, self._generation.guard_turn(to_sample):
            sampled = TurnResult(*super()._generate_single_turn(to_sample, images, num_generations))
        self._generation.check_turn(sampled)
        return context.finish_turn(sampled)

    def _tool_call_loop(
        self,
        prompts: Any,
        prompt_ids: Any,
        completion_ids: Any,
        completions: Any,
        logprobs: Any,
        sampling_mask: Any,
        images: Any,
    ) -> Any:
        with self._generation.guard_tool_loop(prompt_ids, images), self._tool_guard.guard_calls():
            return super()._tool_call_loop(
                prompts, prompt_ids, completion_ids, completions, logprobs, sampling_mask, images
            )

    def _get_tool_suffix_ids(self, tool_messages: Any) -> Any:
        return super()._get_tool_suffix_ids(self._tool_guard.as_text(tool_messages))

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        context = self._generation.context_for("_calculate_rewards")
        columns = inputs, prompts, *context.restore_completions(completions, completion_ids_list)
        context.scores = reward_funcs.checked_rewards(self, self._reward_watch, super()._calculate_rewards, *columns)
        return context.scores

    def _is_replaced_by_user(self, method: str) -> bool:
        """Return whether a subclass overrides this method of ours, or another function was set on the instance."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(GRPOTrainer, method)


def _verify_models(given: Mapping[str, Any]) -> None:
    """The policy and any reward models, among the trainer's arguments. TRL loads the reference by the policy's name."""
    rewards = given.get("reward_funcs")
    for model in (given["model"], *(rewards if isinstance(rewards, list) else [rewards])):
        name = model if isinstance(model, str) else getattr(model, "name_or_path", None)
        manifest.verify_model(name)


def _reference_as_planned(config: Any, pipeline: Pipeline | None) -> AbstractContextManager[None]:
    """TRL keeps a reference model if there is a KL penalty. Plugins may need one without, or bring their own."""
    if pipeline is None or pipeline.loads_reference == bool(config.beta):
        return nullcontext()
    return patch_attributes(config, beta=float(pipeline.loads_reference))


def get_session(trainer: GRPOTrainer) -> Session:
    """The run behind a trainer, for the commands and the test kit."""
    return trainer._session


def _no_rows(_: object) -> list[Any]:
    return []
