"""`GRPOTrainer`: TRL's trainer with plugins. This is the place to start reading.

A run takes one of two loops. In trl-ext's pipeline, `training_step` hands each micro-step to `training/step.py`, which
builds the batch with the plugins, and calls back into TRL to sample, score and compute the policy loss. In TRL's own
loop, which runs only without plugins, the overrides here merely add checks, save extra state in checkpoints, and
write the run folder.
"""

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
from trl_ext.backend import fallback, loop, policy, tools, trl_api, uploads
from trl_ext.backend.facade import Backend
from trl_ext.backend.loop import PendingLoss
from trl_ext.backend.multi_turn import TURN_PROMPTS_FIELD, guard_rollout_func
from trl_ext.backend.reward_funcs import RewardGuard, get_reward_names
from trl_ext.backend.trl_api import GenerateResult, TurnResult, default_config
from trl_ext.backend.weights import (
    copy_adapter_to_reference,
    has_reference_adapter,
    keep_4bit_model_trainable,
    load_renamed_weights,
    make_hub_kernels_optional,
    make_pissa_reproducible,
    prepare_fsdp_optimizer_for_saving,
    warn_if_base_was_changed_twice,
)
from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.fast import paths
from trl_ext.pipeline.compatibility import check_dataset_size
from trl_ext.pipeline.hooks import PluginSpec, resolve_plugins
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.preflight import teachers
from trl_ext.preflight.arguments import check_trainer_arguments
from trl_ext.preflight.plan import plan_run
from trl_ext.rollouts.scorer import RewardAggregator, find_correctness_index
from trl_ext.training.evaluation import Evaluation, EvaluationSettings
from trl_ext.training.output_dir import OutputDir
from trl_ext.training.recorder import RunRecorder
from trl_ext.training.run_description import describe_plugins, name_code
from trl_ext.training.session import Session
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.redaction import redact_secrets, remember_secrets


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes every argument of `trl.GRPOTrainer`, and these:

    Args:
        plugins: The plugins, in the order in which they run. Each is a name, `{name: {option: value}}` or a `Plugin`.
        fast: Whether to use the fast paths. A mapping turns single paths off, as in `{"group_sampler": False}`. With
            `fast=False` and no plugins, training gives exactly TRL's result.
        generate_ahead: Whether a vLLM server samples [the next batch](scaling.md#generating-ahead) during each update.
        correctness_reward: The name of the reward function that decides `Rollout.correct`. By default it is the first.
        correct_threshold: The lowest score from that function at which a rollout counts as correct.
        tool_timeout: The seconds that one tool call may take, by default 120. A call that takes longer returns an error
            message to its episode.
        overwrite_output_dir: Whether `train` may replace an earlier run in `output_dir`. Otherwise it raises an error.
        eval_accuracy: Whether to measure [held-out accuracy](comparing.md#held-out-accuracy) on `eval_dataset`, before
            and after training. The other `eval_` arguments are the keys of the same names on that page.

    Once `train` has started, `name in trainer.fast_paths` says whether a fast path is on. After training,
    `trainer.outcomes` holds the closing summary: for each `plugin`, its `effects`, `idle_reason` and `time_share`.
    """

    def __init__(
        self,
        *args: Any,
        plugins: Sequence[PluginSpec] | None = None,
        fast: paths.FastSetting = True,
        generate_ahead: bool = False,
        correctness_reward: str | None = None,
        correct_threshold: float = 1.0,
        tool_timeout: float | None = None,
        overwrite_output_dir: bool = False,
        eval_accuracy: bool = False,
        eval_every: float | None = None,
        eval_samples: int | None = None,
        eval_k: Sequence[int] | None = None,
        eval_temperature: float | None = None,
        eval_by: Sequence[str] | None = None,
        eval_limit: int | None = None,
        eval_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        # First, make every check that needs no weights, since loading them can take minutes.
        trl_api.check_trl_methods()
        tools.check_tool_timeout(tool_timeout)
        eval_settings = EvaluationSettings.from_keys(
            {
                "eval_accuracy": eval_accuracy,
                "eval_every": eval_every,
                "eval_samples": eval_samples,
                "eval_k": eval_k,
                "eval_temperature": eval_temperature,
                "eval_by": eval_by,
                "eval_limit": eval_limit,
                "eval_batch_size": eval_batch_size,
                "correct_threshold": correct_threshold,
            }
        )
        check_trainer_arguments(args, kwargs)
        trl_call = inspect.signature(trl.GRPOTrainer.__init__).bind(self, *args, **kwargs)
        arguments = trl_call.arguments  # TRL's arguments by name; changing one changes what TRL is given
        self.plugins, self.generate_ahead = resolve_plugins(plugins), generate_ahead
        self._overridden = fallback.find_overridden_methods(self, GRPOTrainer)
        self._resumed_state: Any = None
        self._overwrite_output_dir = overwrite_output_dir
        self._own_run_folder: Path | None = None  # where an earlier `train` of this trainer wrote its records
        fast = fast if paths.requested_fast_paths(fast) else False
        dataset = arguments.get("train_dataset")
        check_dataset_size(dataset if isinstance(dataset, Sized) else None, None)
        if not arguments.get("environment_factory"):  # an environment may add a reward function of its own
            find_correctness_index(get_reward_names(arguments.get("reward_funcs")), correctness_reward)
        config = arguments["args"] = arguments.get("args") or default_config(arguments["model"])
        remember_secrets([config, *self.plugins.values()])
        _verify_models(arguments)
        plan = plan_run(
            self.plugins,
            config,
            dataset,
            AgentSetup.from_arguments(arguments),
            find_rewards=partial(fallback.has_rewards, arguments),
            fast=bool(fast),
            generate_ahead=generate_ahead,
            subclass_override=self._find_blocking_override(),
        )
        pipeline = None if plan.uses_trl_loop else plan.pipeline
        fallback_reason = plan.fallback_reason
        teachers.check_for_trainer(pipeline, arguments)
        eval_settings.check_has_rewards(plan.has_rewards)
        self._evaluation = _build_evaluation(eval_settings, config, arguments.get("eval_dataset"))
        self._eval_keys = eval_settings.model_dump(exclude_defaults=True) | name_code(arguments)
        self._eval_keys |= {"correctness_reward": correctness_reward} if correctness_reward else {}
        self._tracker_settings = {
            "plugins": list(self.plugins),
            "plugin_options": describe_plugins(self.plugins),
            "fast": paths.requested_fast_paths(fast),
            "generate_ahead": generate_ahead,
            "correctness_reward": correctness_reward,
            "correct_threshold": correct_threshold,
        }
        plan.log_warnings()

        # Then let TRL load the models.
        if not plan.has_rewards:  # TRL requires a reward function
            arguments["reward_funcs"], config.reward_weights = [fallback.placeholder_reward], None
        if arguments.get("peft_config") is not None:
            arguments["peft_config"] = make_pissa_reproducible(arguments["peft_config"])
        make_hub_kernels_optional()
        user_gave_reference = has_reference_adapter(arguments["model"])
        with _load_reference_only_if_needed(config, pipeline):
            super().__init__(*trl_call.args[1:], **trl_call.kwargs)
        self.beta = self.args.beta  # undo the value that made TRL load, or not load, a reference model
        trl_api.check_trl_attributes(self)
        keep_4bit_model_trainable(self.model)
        if has_reference_adapter(self.model) and not user_gave_reference:
            copy_adapter_to_reference(self.model)
        if fallback.uses_tensor_parallelism(self):  # a model that was sharded as it loaded shows this only now
            self._check_can_use_trl_loop(fallback.TENSOR_PARALLELISM)
            pipeline, fallback_reason = None, fallback.TENSOR_PARALLELISM
        if pipeline is not None and pipeline.models.comparison_request:
            policy.check_head_can_be_compared(self.model)

        # Last, build our own parts around it.
        backend = Backend.from_trainer(self)
        self._generation, self._loop = backend.generation, backend.loop
        weights = backend.scoring.weights
        correctness_name = list(weights)[find_correctness_index(self.reward_func_names, correctness_reward)]
        aggregator = RewardAggregator(
            weights, correctness_name, correct_threshold, is_user_chosen=correctness_reward is not None
        )
        if pipeline is not None:
            self.reward_func_names: list[str] = list(weights)  # these names are unique
        self._reward_guard = RewardGuard(self, backend.log.warn)
        self._tool_guard = tools.ToolGuard(self, backend.log, tool_timeout)
        self._session = Session(backend, aggregator, fast, pipeline, fallback_reason)

    @property
    def fast_paths(self) -> paths.FastPaths:
        return self._session.forward.paths

    @property
    def outcomes(self) -> list[PluginSummary]:
        return self._session.outcomes

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._check_user_overrides()
        with (
            uploads.redact_settings(self),
            self._record_run(resume_from_checkpoint),
            self._session.training_context(resume_from_checkpoint) as checkpoint,
        ):
            state_file = checkpoint and checkpoint / "trainer_state.json"
            self._resumed_state = state_file and transformers.TrainerState.load_from_json(state_file)
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    @contextmanager
    def _record_run(self, resume: str | Path | bool | None) -> Iterator[None]:
        """Lock `output_dir` and write the run folder during the block, unless `trl-ext train` already does both."""
        if any(isinstance(callback, RunRecorder) for callback in self.callback_handler.callbacks):
            yield
            return
        path, model_name = Path(self.args.output_dir), getattr(self.model, "name_or_path", "")
        has_own_records = path == self._own_run_folder
        output = OutputDir(path, resume, model_name, self._overwrite_output_dir, has_own_records=has_own_records)
        with output.claim(self._session.backend.ranks) as delete_earlier_run:
            recorder = RunRecorder(self._session, output, delete_earlier_run, self._evaluation, None, self._eval_keys)
            self.add_callback(recorder)
            try:
                yield
            finally:
                self.pop_callback(recorder)
                if recorder.owns_folder:
                    self._own_run_folder = path
            recorder.finish()
        recorder.show_results()

    # One micro-step

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Run one micro-step. In the pipeline, it may hold any number of forward and backward passes."""
        step_runner = self._session.step_runner
        if step_runner is None:
            return super().training_step(model, inputs, num_items_in_batch)
        if not (step_runner.is_idle and model.training):  # setting the mode takes milliseconds with LoRA
            model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimiser swaps the weights
            self.optimizer.train()
        self._session.begin_micro_step()
        start = time.perf_counter()
        loss = step_runner.run_micro_step(model, inputs)
        self._step += 1
        self._current_train_step_time += time.perf_counter() - start
        if self.accelerator.sync_gradients:
            self._metrics["train"]["step_time"].append(self._current_train_step_time)
            self._current_train_step_time: float = 0.0
        return loss

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if isinstance(generation_batch, PendingLoss):  # one of the pipeline's passes, from `TrlLoop.backward`
            return generation_batch
        return super()._prepare_inputs(generation_batch)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, PendingLoss):
            return inputs.compute(model)
        with policy.gather_head_with_fsdp(self.accelerator.unwrap_model(model)):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run TRL's evaluation step, without the KL penalty if a plugin's model has replaced TRL's reference model."""
        pipeline = self._session.pipeline
        with patch_attributes(self, beta=0.0) if pipeline and pipeline.models.reference_key else nullcontext():
            return super().prediction_step(*args, **kwargs)

    # Generation and scoring. These run in TRL's own loop too. backend/generation.py shows how they call one another.

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        is_for_pipeline = self._session.step_runner is not None and self.model.training
        with (
            policy.keep_checkpointing() if is_for_pipeline else nullcontext(),
            self._reward_guard.expect_groups(len(inputs)),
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
            raise UsageError(
                f"TRL's own loop would ignore rollout_func's {TURN_PROMPTS_FIELD}, and train on the wrong prompts. Add "
                "a plugin, so that trl-ext's pipeline runs."
            )
        masks = generated.tool_mask
        lengths = [len(ids) for ids in generated.completion_ids] if masks is None else [sum(mask) for mask in masks]
        self._session.count_trl_loop_tokens(sum(lengths))

    def _generate(self, prompts: Any) -> GenerateResult:
        context = self._generation.context_for("_generate")
        prompts = context.start_generation(prompts)
        with guard_rollout_func(self), context.cache_decoded_texts():
            result = GenerateResult(*super()._generate(prompts))
        self._reward_guard.reasoning.record_prompts(result.prompt_ids)
        return context.finish_generation(self._generation.drop_unusable_logps(result))

    def _tokenize_prompts(self, prompts: Any) -> Any:
        """Tokenise as TRL does, except that TRL lets a batch's first text decide whether all get a BOS token."""
        bos, tokenize = self._tokenizer.bos_token, super()._tokenize_prompts
        if bos and isinstance(prompts[0], str) and len({prompt.startswith(bos) for prompt in prompts}) > 1:
            return [ids for prompt in prompts for ids in tokenize([prompt])[0]], None  # texts have no images
        return tokenize(prompts)

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> TurnResult:
        context = self._generation.context_for("_generate_single_turn")
        if context.given_turn is not None:
            return context.given_turn
        if self.environment_factories:
            # `reset` may give a group's rollouts different prompts, and a vLLM server would be sent only the first.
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
        return super()._get_tool_suffix_ids(self._tool_guard.escape_messages(tool_messages))

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        context = self._generation.context_for("_calculate_rewards")
        completions, completion_ids_list = context.restore_completions(completions, completion_ids_list)
        context.scores = self._reward_guard.calculate(
            super()._calculate_rewards, inputs, prompts, completions, completion_ids_list
        )
        return context.scores

    # A user's overrides

    def _is_replaced_by_user(self, method: str) -> bool:
        """Return whether a subclass overrides this method of ours, or another function was set on the instance."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(GRPOTrainer, method)

    def _find_blocking_override(self) -> str | None:
        """Describe a user's override that keeps the pipeline from running. Return None if there is none.

        Without plugins that is any override of a method that the pipeline replaces, since TRL's loop can run instead.
        """
        if self.plugins or self.generate_ahead:
            return fallback.find_unsupported_override(self, GRPOTrainer)
        return f"a subclass's own {self._overridden[0]}" if self._overridden else None

    def _check_can_use_trl_loop(self, reason: str) -> None:
        """Raise if the run needs the pipeline, although it has something that only TRL's loop supports."""
        fallback.check_plugins_supported(self.plugins, reason)
        if self.generate_ahead:
            fallback.check_can_generate_ahead(self.args, AgentSetup(), reason)

    def _check_user_overrides(self) -> None:
        """Look for overrides again as training starts, since methods may have been set on the instance meanwhile."""
        self._overridden = fallback.find_overridden_methods(self, GRPOTrainer)
        if fallback_reason := self._find_blocking_override():
            self._check_can_use_trl_loop(fallback_reason)
            self._session.fall_back_to_trl_loop(fallback_reason)
        for name in self._overridden:
            if (self.plugins or self.generate_ahead) and name not in (
                fallback.GENERATION_METHOD,
                fallback.FORWARD_METHOD,
            ):
                self._session.backend.log.warn(
                    f"With plugins, a subclass's own {name} gets trl-ext's batches and not TRL's, so its changes may "
                    "be lost or distorted. Make them in a plugin (docs/porting.md)."
                )

    # Reading the data

    def get_train_dataloader(self) -> Any:
        """Return TRL's loader. If the pipeline selects the prompts itself, the loader only counts the micro-steps."""
        pipeline = self._session.pipeline
        if pipeline is not None and pipeline.dataset_size is not None:
            # The real loader would read a whole generation batch for every micro-step.
            with patch_attributes(self, train_dataset=range(pipeline.dataset_size), data_collator=_collate_nothing):
                return super().get_train_dataloader()
        loader = super().get_train_dataloader()
        if self._resumed_state and isinstance(self.train_dataset, Sized) and hasattr(loader, "set_epoch"):
            # transformers does this too, but only after it has wrapped the loader to skip the epoch's first batches.
            # On several ranks that call no longer reaches TRL's sampler, which would use the first epoch's order.
            loader.set_epoch(int(self._resumed_state.epoch + 1e-9))
        return loader

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(*args, **kwargs)
        if self._resumed_state and not isinstance(self.train_dataset, Sized) and not self.args.ignore_data_skip:
            return loop.find_stream_position(self._resumed_state, self.args)
        return position

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        """Return no batches once the run is over. Otherwise transformers adds a step when a finished run resumes."""
        if self.state.global_step >= self.state.max_steps:
            return [], None
        if self.generate_ahead and not isinstance(self.train_dataset, Sized):
            epoch_iterator = self._loop.allow_peeking(epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    # Checkpoints

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}").resolve()
        if folder == self._session.last_checkpoint:  # writing it again would put the only good checkpoint at risk
            return
        prepare_fsdp_optimizer_for_saving(self)
        self._loop.save_complete_checkpoint(folder, self._session.save, partial(super()._save_checkpoint, model, trial))
        self._session.last_checkpoint = folder

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        warn_if_base_was_changed_twice(resume_from_checkpoint, self._session.backend.log.warn)
        with load_renamed_weights(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        with self._session.backend.ranks.propagate_errors():
            manifest.verify_model(self.state.best_model_checkpoint)
        with load_renamed_weights(self, self.state.best_model_checkpoint):
            super()._load_best_model()

    # Logging, saving and uploading

    def log(self, *args: Any, **kwargs: Any) -> None:
        fallback.drop_empty_metrics(self)
        with uploads.redact_settings(self), uploads.escape_printed_completions():
            super().log(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write TRL's model card, with a section on the plugins and without any secrets."""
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


def get_session(trainer: GRPOTrainer) -> Session:
    """Return the trainer's `Session`, for the commands and the test kit."""
    return trainer._session


def _build_evaluation(settings: EvaluationSettings, config: Any, held_out: Any) -> Evaluation | None:
    """Return the held-out evaluation, or None if the run has none."""
    if not settings.is_on:
        if unused := sorted(settings.model_dump(exclude_defaults=True).keys() - {"correct_threshold"}):
            raise UsageError(f"{unused[0]} has no effect without held-out accuracy. Pass eval_accuracy=True too.")
        return None
    if held_out is None or isinstance(held_out, Mapping):
        raise UsageError(
            "Held-out accuracy needs one dataset as eval_dataset. To measure several, concatenate them, and name a "
            "column that tells them apart in eval_by."
        )
    evaluation = Evaluation(settings, config, held_out)
    if not evaluation.rows:
        raise UsageError("eval_dataset is empty. Check the file, the split and any filter.")
    return evaluation


def _verify_models(arguments: Mapping[str, Any]) -> None:
    """Raise if the policy or a reward model comes from a damaged checkpoint.

    A policy that is already loaded is checked too, since TRL loads the reference model from the same folder.
    """
    rewards = arguments.get("reward_funcs")
    for model in (arguments["model"], *(rewards if isinstance(rewards, list) else [rewards])):
        name = model if isinstance(model, str) else getattr(model, "name_or_path", None)
        manifest.verify_model(name)


def _load_reference_only_if_needed(config: Any, pipeline: Pipeline | None) -> AbstractContextManager[None]:
    """Change `beta` while TRL's constructor runs, since TRL loads a reference model exactly if `beta` is not 0.

    Plugins may need the reference model without a KL penalty, or may bring a reference of their own.
    """
    if pipeline is None or pipeline.loads_reference == bool(config.beta):
        return nullcontext()
    return patch_attributes(config, beta=float(pipeline.loads_reference))


def _collate_nothing(_: object) -> list[Any]:
    return []
