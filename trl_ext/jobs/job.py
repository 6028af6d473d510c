"""Turns a recipe into a checked `Job`, and trains it.

Every command that takes a recipe starts with `prepare_job`. `trl-ext train` then calls `train_job`.
"""

import logging
import re
import timeit
from collections.abc import Callable, Container, Mapping, Sized
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from trl_ext.backend import trl_api
from trl_ext.backend.reward_funcs import deduplicate_names, get_reward_names
from trl_ext.backend.tokenization import TokenizerOnlyTrainer
from trl_ext.backend.trl_api import GRPOConfig
from trl_ext.checkpoint import manifest, state
from trl_ext.data import sources
from trl_ext.errors import UsageError
from trl_ext.jobs.model import (
    check_machine,
    check_model,
    check_reference,
    check_settings,
    load_without_weights,
    trainer_model_arguments,
)
from trl_ext.pipeline import compatibility, requirements
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.pipeline.prompt_sampler import prompts_per_batch
from trl_ext.preflight import teachers
from trl_ext.preflight.lengths import HELD_OUT, TRAINING, LengthChecker, LengthReport
from trl_ext.preflight.plan import Plan, plan_run
from trl_ext.recipe import agents, loader, reward_specs, schema, validation
from trl_ext.rollouts import scorer
from trl_ext.trainer import GRPOTrainer, get_session
from trl_ext.training.evaluation import Evaluation, EvaluationSettings
from trl_ext.training.output_dir import OutputDir
from trl_ext.training.recorder import RunRecorder
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.images import prompt_with_images
from trl_ext.utils.redaction import HIDDEN, remember_secrets

logger = logging.getLogger("trl_ext")

_NEED_A_LAUNCH = ("deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend")
"""The keys with which a `GRPOConfig` can be built only in a launched process."""


@dataclass(frozen=True)
class Job:
    """A recipe that has passed the preflight, with everything loaded except the weights."""

    values: dict[str, Any]
    """The recipe's validated values."""
    args: Any
    """The `GRPOConfig`. `model_args` and `script_args` are TRL's `ModelConfig` and `GRPOScriptArguments`."""
    model_args: Any
    script_args: Any
    extras: schema.ExtraKeys
    output: OutputDir
    reward_funcs: list[Any]
    agent_parts: agents.AgentParts
    train_set: Any
    """The prompts to sample: the held-out set, if the job only evaluates. None if the data was skipped offline."""
    has_data: bool
    """False if the environment generates its tasks. `train_set` then holds one batch of empty prompts."""
    held_out: Any
    evaluation: Evaluation | None
    plan: Plan
    """The outcome of the preflight. The trainer makes a plan of its own, and logs the same warnings."""
    policy: TokenizerOnlyTrainer | None
    """The policy's config and tokenizer. None if the job was prepared offline."""
    length_reports: dict[str, LengthReport]
    """Whether the prompts fit the context, for each set that the job samples: `TRAINING` and `HELD_OUT`."""
    teachers: dict[str, teachers.TeacherInfo]
    """The plugins' frozen models, by source. Empty if the job was prepared offline."""

    @property
    def pipeline(self) -> Pipeline:
        return self.plan.pipeline

    @property
    def _reward_names(self) -> list[str]:
        return get_reward_names(self.reward_funcs) + self.agent_parts.reward_names or [requirements.NO_REWARD]

    @property
    def has_rewards(self) -> bool:
        return self.plan.has_rewards

    @property
    def reward_weights(self) -> dict[str, float]:
        """The weight of each reward, by the name that the trainer will give it."""
        names, weights = deduplicate_names(self._reward_names), self.args.reward_weights or []
        return dict(zip_longest(names, weights, fillvalue=1.0))  # type: ignore[arg-type]

    @property
    def correctness_reward(self) -> str:
        """The name of the reward that decides whether a rollout is correct."""
        index = scorer.find_correctness_index(self._reward_names, self.extras.correctness_reward)
        return list(self.reward_weights)[index]

    def describe_correctness(self) -> str:
        """Return a sentence that says which reward decides correctness, and at what threshold."""
        by_default = len(self.reward_weights) > 1 and self.extras.correctness_reward is None
        return scorer.describe_correctness(self.correctness_reward, self.extras.correct_threshold, by_default)

    def log_length_warnings(self, sets: Container[str] = (TRAINING, HELD_OUT)) -> None:
        """Warn of the prompts in `sets` that leave no room for a whole completion. Only the first rank logs."""
        for name, report in self.length_reports.items():
            if name in sets and report.warning and self.args.process_index == 0:
                logger.warning(report.warning)

    def verify_checkpoint_to_resume(self) -> None:
        """Compare all checksums of the checkpoint that the run would resume from, and warn of any that it would skip.

        This is for `trl-ext check`. A trainer makes the same comparison, and shares the work among its ranks.
        """
        if resume := self.args.resume_from_checkpoint:
            _, problems = state.choose_checkpoint(resume, self.args.output_dir, checksum_shard=slice(None))
            for problem in problems:
                logger.warning(f"{problem} An earlier checkpoint will be resumed from.")

    def build_trainer(self) -> GRPOTrainer:
        """Load the weights, and return the trainer."""
        try:
            return GRPOTrainer(
                **trainer_model_arguments(self.args, self.model_args),
                **self.agent_parts.arguments,
                reward_funcs=list(self.reward_funcs),
                args=self.args,
                train_dataset=self.train_set,
                eval_dataset=self.held_out if self.args.eval_strategy != "no" else None,
                plugins=self.extras.plugins,
                fast=self.extras.fast,
                generate_ahead=self.extras.generate_ahead,
                correctness_reward=self.extras.correctness_reward,
                correct_threshold=self.extras.correct_threshold,
                overwrite_output_dir=self.extras.overwrite_output_dir,
            )
        except (OSError, ValueError) as error:  # transformers and TRL raise these for bad files and settings
            raise UsageError(str(error)) from error


def prepare_job(
    values: Mapping[str, Any],
    offline: bool = False,
    processes: int | None = None,
    training: bool = True,
    only_plans: bool = False,
) -> Job:
    """Check a recipe as far as possible without loading weights, and load its data, rewards and tokenizer.

    The quickest checks come first. Warnings about plugins and prompt lengths are not logged, but kept in the job,
    because a trainer will give most of them again.

    Args:
        values: The recipe, without its launcher's keys.
        offline: Whether to skip the checks that need the model, the data or this machine.
        processes: The number of processes of a launch that has not happened yet. The recipe is then checked as if it
            had been launched, and the job must not be trained.
        training: False if the job only samples. It then needs no training data, if it evaluates.
        only_plans: Whether the job may be meant for another machine. A missing package is then only a warning.

    Raises:
        UsageError: If the recipe cannot work.
    """
    trl_api.check_trl_methods()
    _check_secrets_are_given(values)
    remember_secrets(values)  # so that validation errors do not show them
    values, plugins = validation.validate_recipe(values)
    remember_secrets(values)  # again, since values from the command line have now been parsed
    extras: schema.ExtraKeys = schema.build_section(schema.ExtraKeys, values)
    script_args = schema.build_section(trl_api.GRPOScriptArguments, values)
    model_args = schema.build_section(trl_api.ModelConfig, values)
    mixture = schema.build_section(trl_api.DatasetMixtureConfig, values)
    args = _build_grpo_config(machine_defaults(values) | values, processes)
    args.model_init_kwargs = _model_init_kwargs(args, model_args)

    # The rewards, and the settings that can be checked without data.
    agent_parts = agents.load_agent_parts(extras)
    reward_funcs = reward_specs.load_reward_funcs(script_args)
    scorer.find_correctness_index(get_reward_names(reward_funcs) + agent_parts.reward_names, extras.correctness_reward)
    check_settings(args, model_args, len(reward_funcs), training)
    evaluation_settings = EvaluationSettings.from_keys(vars(extras))
    evaluates = evaluation_settings.is_on
    has_rewards = bool(reward_funcs or agent_parts.reward_names)
    if training and not plugins:  # the plan checks this too, but only after the data has been loaded
        requirements.check_learning_signal(None, args, has_rewards)
    if not has_rewards and not training:
        raise UsageError(
            "The recipe has no reward, so nothing says which completions are correct. Name one, as in "
            "--reward_funcs exact_answer."
        )
    evaluation_settings.check_has_rewards(has_rewards)

    # The data.
    needs_held_out, only_evaluates = evaluates or args.eval_strategy != "no", evaluates and not training
    has_data = bool(script_args.dataset_name or mixture.datasets or (only_evaluates and extras.eval_dataset_name))
    train_set = held_out = None
    if not has_data:
        if not agent_parts.agent.environment or agent_parts.is_routed or not training:
            raise UsageError(f"The recipe names no data. Set {'eval_' * only_evaluates}dataset_name.")
        _check_without_data(args, needs_held_out and not extras.eval_dataset_name)
        train_set = sources.make_blank_prompts(prompts_per_batch(args), extras)
        held_out = sources.load_held_out(script_args, mixture, extras) if needs_held_out and not offline else None
    elif not (offline and sources.needs_download(script_args, mixture)):
        if only_evaluates:
            train_set = held_out = sources.load_held_out(script_args, mixture, extras)
        else:
            train_set, held_out = sources.load_datasets(script_args, mixture, extras, needs_held_out)
        if not hasattr(train_set, "__len__") and args.max_steps <= 0:
            raise UsageError("A streamed dataset has no length. Set max_steps.")
    for dataset in (train_set, held_out):
        if dataset is not None:
            reward_specs.check_reward_signatures(reward_funcs, next(iter(dataset)), agent_parts.agent)
            agent_parts.check_data(dataset)

    # The plugins. An environment without a dataset rules some of them out, and data that was skipped offline must not
    # count as no dataset. So in that case the plan is not told of the environment, and `check_agent` is.
    agent = agent_parts.agent
    if train_set is None:
        agent = agent._replace(tools=agent.always_episodes, environment=False)
    plan = plan_run(
        plugins,
        args,
        train_set,
        agent,
        find_rewards=lambda _: has_rewards,
        fast=bool(extras.fast),
        generate_ahead=extras.generate_ahead,
    )
    compatibility.check_agent(plan.pipeline.registry, agent_parts.agent, has_data)
    check_reference(args, model_args, plan.pipeline.uses_reference)
    reward_arguments = reward_specs.saved_arguments(script_args)
    evaluation = Evaluation(evaluation_settings, args, held_out, reward_arguments) if evaluates else None

    # The machine and the models.
    model_name, policy = model_args.model_name_or_path, None
    output = OutputDir(Path(args.output_dir), args.resume_from_checkpoint, model_name, extras.overwrite_output_dir)
    if not offline:
        check_machine(args, model_args, only_plans)
        output.check(is_first_rank=args.process_index == 0)
        for name in (model_name, script_args.reward_model_name_or_path):
            manifest.verify_model(name)
        policy = _load_and_check_policy(args, model_args, agent_parts, next(iter(train_set or ())))
    teacher_info = teachers.check_teachers(plan.pipeline, policy and policy.processing_class)

    # The prompts' lengths. An environment or a rollout_func builds its prompts only at run time.
    length_reports = {}
    if policy and not (agent.environment or agent.rollout_func):
        checker = LengthChecker.from_policy(policy)
        if training:
            length_reports[TRAINING] = checker.check_training_prompts(train_set, plan.pipeline)
        elif not evaluates:
            length_reports[TRAINING] = checker.check_prompts(train_set, TRAINING)
        if held_out is not None:
            length_reports[HELD_OUT] = checker.check_prompts(_held_out_in_use(held_out, args, extras), HELD_OUT)

    return Job(
        values=values,
        args=args,
        model_args=model_args,
        script_args=script_args,
        extras=extras,
        output=output,
        reward_funcs=reward_funcs,
        agent_parts=agent_parts,
        train_set=train_set,
        has_data=has_data,
        held_out=held_out,
        evaluation=evaluation,
        plan=plan,
        policy=policy,
        length_reports=length_reports,
        teachers=teacher_info,
    )


def train_job(job: Job) -> None:
    """Train the job, save its model and records in `output_dir`, and print the results. Every rank must call this."""
    if job.args.eval_strategy == "no":  # the trainer gives every other warning, but it does not get the held-out set
        job.log_length_warnings([HELD_OUT])
    with job.output.claim(Ranks(job.args.distributed_state)) as clear_output:
        _train(job, clear_output)


# Preparing


def _check_secrets_are_given(values: Mapping[str, Any]) -> None:
    """Reject a value that is a redacted secret, as it is in a recipe that was read from a run folder."""
    for key, value in values.items():
        if HIDDEN in repr(value) and key != "run_name":  # a comparison names its runs after their options
            raise UsageError(
                f"`{key}` seemed to hold a secret, so the run folder has {HIDDEN} in its place. "
                f"Name the run's recipe with --recipe (for compare, in place of the folder), or give --{key} again."
            )


def _build_grpo_config(values: Mapping[str, Any], processes: int | None) -> Any:
    """Build the `GRPOConfig`. With `processes`, it has that world size, although nothing has been launched."""
    # Only our class allows one generation. Otherwise use TRL's, so that training_args.bin loads without trl-ext.
    config_class = GRPOConfig if values.get("num_generations") == 1 else trl_api.TrlGRPOConfig
    if processes is None:
        return schema.build_section(config_class, values)
    as_if_launched = type("GRPOConfig", (config_class,), {"world_size": processes})
    return schema.build_section(
        as_if_launched, {key: value for key, value in values.items() if key not in _NEED_A_LAUNCH}
    )


def _model_init_kwargs(args: Any, model_args: Any) -> dict[str, Any]:
    """Return the arguments of `from_pretrained`. The recipe's `model_init_kwargs` override its separate keys."""
    is_quantised = model_args.load_in_4bit or model_args.load_in_8bit
    return {
        "revision": model_args.model_revision,
        "attn_implementation": model_args.attn_implementation,
        "dtype": model_args.dtype,
        **({"device_map": "cpu"} if args.use_cpu and is_quantised else {}),
        **(args.model_init_kwargs or {}),
    }


def machine_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return default settings for a run on the CPU, or nothing for a run on an accelerator.

    The CPU is used if the recipe asks for it or there is no accelerator. It runs in float32, unless its bf16 is faster.
    """
    if not values.get("use_cpu") and torch.accelerator.is_available():
        return {}
    fast_bf16 = bf16_is_faster_on_cpu()
    if not fast_bf16 and (values.get("bf16") or values.get("dtype") == "bfloat16"):
        logger.warning(
            "This CPU has no fast bf16, which can be a hundred times slower. "
            "To run on it, try --bf16 false --dtype float32."
        )
    bf16 = fast_bf16 and not values.get("fp16") and values.get("dtype") != "float32"
    return {"use_cpu": True, "bf16": bf16, "dataloader_pin_memory": False}


def bf16_is_faster_on_cpu() -> bool:
    """Return whether this CPU has bf16 instructions, and multiplies matrices clearly faster with them.

    The margin is wide, so that timing noise cannot give two runs on one machine different precisions.
    """
    if not any(getattr(torch.cpu, test, bool)() for test in ("_is_amx_tile_supported", "_is_avx512_bf16_supported")):
        return False

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(512, 512, dtype=dtype)
        return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))

    return seconds(torch.bfloat16) < 0.75 * seconds(torch.float32)


def _check_without_data(args: Any, lacks_held_out: bool) -> None:
    """Check a recipe that has no dataset, because its environment generates the tasks."""
    if args.max_steps <= 0:
        raise UsageError("Without a dataset, the environment generates tasks without end. Set max_steps.")
    if lacks_held_out:
        raise UsageError(
            "Held-out accuracy needs tasks that stay the same. Set eval_dataset_name to data with a row for each, "
            "such as a seed for the environment's reset."
        )


def _load_and_check_policy(
    args: Any, model_args: Any, agent_parts: agents.AgentParts, first_row: Mapping[str, Any]
) -> TokenizerOnlyTrainer:
    """Load the policy's config and tokenizer, and check them against the first prompt, LoRA and any tools."""
    policy = load_without_weights(args, model_args)
    check_model(model_args, policy, prompt_with_images(first_row))
    if tools := agent_parts.tools_for_row(first_row):
        policy.set_tools(tools, model_args.model_name_or_path)
    return policy


def _held_out_in_use(held_out: Any, args: Any, extras: schema.ExtraKeys) -> Any:
    """Return the held-out rows that will be sampled. That is all of them under TRL's `eval_strategy`."""
    if extras.eval_limit is None or args.eval_strategy != "no":
        return held_out
    return held_out.take(min(extras.eval_limit, len(held_out)) if isinstance(held_out, Sized) else extras.eval_limit)


# Training


def _train(job: Job, clear_output: Callable[[], None] | None) -> None:
    """Train in a locked `output_dir`. `clear_output` deletes the run that this one replaces, if there is such a run."""
    trainer, args = job.build_trainer(), job.args
    session = get_session(trainer)
    resume = args.resume_from_checkpoint
    if resume and job.output.find_resumed_records() is None:
        trainer.accelerator.print("trl-ext: the checkpoint has no run folder, so tokens and seconds count from here.")
    recipe = loader.resolve_paths(job.values, Path())
    recorder = RunRecorder(session, job.output, clear_output, job.evaluation, recipe)
    trainer.add_callback(recorder)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(args.output_dir)
    trainer.save_state()
    recorder.finish()
    trainer.accelerator.print(f"Saved the {'adapter' if job.model_args.use_peft else 'model'} in {args.output_dir}")
    recorder.show_results()
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=_hub_dataset_name(job.script_args.dataset_name))
    trainer.accelerator.end_training()


def _hub_dataset_name(name: str | None) -> str | None:
    """Return the dataset's name for the model card if it is a hub id. Local paths and URLs must not be published."""
    return name if name and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) and not Path(name).exists() else None
