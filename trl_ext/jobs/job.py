"""Defaults that depend on the machine.

A recipe, checked as far as it can be without weights, and ready to become a trainer.

Trains a job, and leaves a run folder that describes itself.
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
from trl_ext.jobs.evaluation import Evaluation, print_summary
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
from trl_ext.preflight import lengths, teachers
from trl_ext.preflight.lengths import LengthChecker
from trl_ext.preflight.plan import Plan, plan_run
from trl_ext.recipe import agents, loader, reward_specs, schema, validation
from trl_ext.rollouts import scorer
from trl_ext.runs import statistics
from trl_ext.trainer import GRPOTrainer, get_session
from trl_ext.training.output_dir import OutputDir
from trl_ext.training.recorder import RunRecorder
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.images import prompt_with_images
from trl_ext.utils.redaction import HIDDEN, remember_secrets

logger = logging.getLogger("trl_ext")


def machine_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Use the CPU if there is nothing else, and there use fp32 unless bf16 is faster."""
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
    """The instructions must exist and win clearly, so that noise cannot make two runs on one machine differ."""
    if not any(getattr(torch.cpu, test, bool)() for test in ("_is_amx_tile_supported", "_is_avx512_bf16_supported")):
        return False

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(512, 512, dtype=dtype)
        return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))

    return seconds(torch.bfloat16) < 0.75 * seconds(torch.float32)


_NEED_A_LAUNCH = ("deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend")


@dataclass(frozen=True)
class Job:
    values: dict[str, Any]
    args: Any
    model_args: Any
    script_args: Any
    extras: schema.ExtraKeys
    output: OutputDir
    reward_funcs: list[Any]
    agent_parts: agents.AgentParts
    train_set: Any
    has_data: bool
    """False if the environment makes up its tasks. `train_set` then holds one batch of empty prompts."""
    held_out: Any
    evaluation: Evaluation | None
    plan: Plan
    """The outcome of the preflight. The trainer makes a plan of its own, and logs the same warnings."""
    policy: TokenizerOnlyTrainer | None
    """None if the job was prepared offline."""
    length_reports: dict[str, lengths.LengthReport]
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
        """By the names that the trainer will give the reward functions."""
        names, weights = deduplicate_names(self._reward_names), self.args.reward_weights or []
        return dict(zip_longest(names, weights, fillvalue=1.0))  # type: ignore[arg-type]

    @property
    def correctness_reward(self) -> str:
        index = scorer.find_correctness_index(self._reward_names, self.extras.correctness_reward)
        return list(self.reward_weights)[index]

    def describe_correctness(self) -> str:
        """Which reward decides what is correct, and from what score."""
        by_default = len(self.reward_weights) > 1 and self.extras.correctness_reward is None
        return scorer.describe_correctness(self.correctness_reward, self.extras.correct_threshold, by_default)

    def log_length_warnings(self, sets: Container[str] = (lengths.TRAINING, lengths.HELD_OUT)) -> None:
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
                correctness_reward=self.extras.correctness_reward,
                correct_threshold=self.extras.correct_threshold,
                overwrite_output_dir=self.extras.overwrite_output_dir,
            )
        except (OSError, ValueError) as error:  # how transformers and TRL refuse files and settings
            raise UsageError(str(error)) from error


def prepare_job(
    values: Mapping[str, Any],
    offline: bool = False,
    processes: int | None = None,
    training: bool = True,
) -> Job:
    """The quickest checks come first.

    `offline` skips those that need the model, the data or the machine.
    `processes` checks for a launch of that size which has not happened yet; the result is then not for training.
    Without `training`, a job that evaluates needs no training data.
    """
    trl_api.check_trl_methods()
    _check_secrets_are_given(values)
    remember_secrets(values)  # for the messages of the next line
    values, plugins = validation.validate_recipe(values)
    remember_secrets(values)  # with those that the command line gave as text
    extras: schema.ExtraKeys = schema.build_section(schema.ExtraKeys, values)
    script, model, mixture = (
        schema.build_section(s, values)
        for s in (trl_api.GRPOScriptArguments, trl_api.ModelConfig, trl_api.DatasetMixtureConfig)
    )
    args = _build_grpo_config(machine_defaults(values) | values, processes)
    args.model_init_kwargs = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
        **({"device_map": "cpu"} if args.use_cpu and (model.load_in_4bit or model.load_in_8bit) else {}),
        **(args.model_init_kwargs or {}),
    }
    parts = agents.load_agent_parts(extras)
    funcs = reward_specs.load_reward_funcs(script)
    scorer.find_correctness_index(get_reward_names(funcs) + parts.reward_names, extras.correctness_reward)
    check_settings(args, model, len(funcs), training)
    evaluates = bool(extras.eval_accuracy or extras.eval_every)
    has_rewards = bool(funcs or parts.reward_names)
    if training and not plugins:  # which needs no data to tell
        requirements.check_learning_signal(None, args, has_rewards)
    if not has_rewards:
        _check_without_rewards(training, evaluates)
    holds_out, only_evaluates = evaluates or args.eval_strategy != "no", evaluates and not training
    has_data = bool(script.dataset_name or mixture.datasets or (only_evaluates and extras.eval_dataset_name))
    train_set = held_out = None
    if not has_data:
        if not parts.agent.environment or parts.is_routed or not training:
            raise UsageError(f"The recipe names no data. Set {'eval_' * only_evaluates}dataset_name.")
        _check_without_data(args, holds_out and not extras.eval_dataset_name)
        train_set = sources.make_blank_prompts(args.generation_batch_size // args.num_generations, extras)
        held_out = sources.load_held_out(script, mixture, extras) if holds_out and not offline else None
    elif not (offline and sources.needs_download(script, mixture)):
        if only_evaluates:
            train_set = held_out = sources.load_held_out(script, mixture, extras)
        else:
            train_set, held_out = sources.load_datasets(script, mixture, extras, holds_out)
        if not hasattr(train_set, "__len__") and args.max_steps <= 0:
            raise UsageError("A streamed dataset has no length. Set max_steps.")
    for dataset in (train_set, held_out):
        if dataset is not None:
            reward_specs.check_reward_signatures(funcs, next(iter(dataset)), parts.agent)
            parts.check_data(dataset)

    # Data that was not read must not pass for no data, with which an environment rules more plugins out.
    agent = (
        parts.agent._replace(tools=parts.agent.always_episodes, environment=False) if train_set is None else parts.agent
    )
    plan = plan_run(plugins, args, train_set, agent, find_rewards=lambda _: has_rewards, fast=bool(extras.fast))
    pipeline = plan.pipeline
    compatibility.check_agent(pipeline.registry, parts.agent, has_data)
    check_reference(args, model, pipeline.uses_reference)
    evaluation = Evaluation(extras, args, held_out, reward_specs.saved_arguments(script)) if evaluates else None
    policy, fits = None, {}
    resume = args.resume_from_checkpoint
    output = OutputDir(Path(args.output_dir), resume, model.model_name_or_path, extras.overwrite_output_dir)
    if not offline:
        check_machine(args, model)
        output.check(is_first_rank=args.process_index == 0)
        for name in (model.model_name_or_path, script.reward_model_name_or_path):
            manifest.verify_model(name)
        policy = _load_and_check_policy(args, model, parts, next(iter(train_set or ())))
    found = teachers.check_teachers(pipeline, policy and policy.processing_class)
    if policy and not (agent.environment or agent.rollout_func):  # which make their own prompts
        if training:
            fits[lengths.TRAINING] = LengthChecker.from_policy(policy).check_training_prompts(train_set, pipeline)
        elif not evaluates:
            fits[lengths.TRAINING] = LengthChecker.from_policy(policy).check_prompts(train_set, lengths.TRAINING)
        if held_out is not None:
            fits[lengths.HELD_OUT] = LengthChecker.from_policy(policy).check_prompts(
                _held_out_in_use(held_out, args, extras), lengths.HELD_OUT
            )
    return Job(
        values=values,
        args=args,
        model_args=model,
        script_args=script,
        extras=extras,
        output=output,
        reward_funcs=funcs,
        agent_parts=parts,
        train_set=train_set,
        has_data=has_data,
        held_out=held_out,
        evaluation=evaluation,
        plan=plan,
        policy=policy,
        length_reports=fits,
        teachers=found,
    )


def _check_secrets_are_given(values: Mapping[str, Any]) -> None:
    """The recipe in a run folder has a mark in place of each."""
    for key, value in values.items():
        if HIDDEN in repr(value) and key != "run_name":  # a comparison names its runs after their options
            raise UsageError(
                f"`{key}` seemed to hold a secret, so the run folder has {HIDDEN} in its place. "
                f"Name the run's recipe with --recipe (for compare, in place of the folder), or give --{key} again."
            )


def _load_and_check_policy(
    args: Any, model: Any, parts: agents.AgentParts, first_row: Mapping[str, Any]
) -> TokenizerOnlyTrainer:
    policy = load_without_weights(args, model)
    check_model(model, policy, prompt_with_images(first_row))
    if tools := parts.tools_for_row(first_row):
        policy.set_tools(tools, model.model_name_or_path)
    return policy


def _check_without_rewards(training: bool, evaluates: bool) -> None:
    """Accuracy and verified solutions are a reward function's verdicts."""
    if not training:
        raise UsageError(
            "The recipe has no reward, so nothing says which completions are correct. Name one, as in "
            "--reward_funcs exact_answer."
        )
    if evaluates:
        raise UsageError(
            "Held-out accuracy (eval_accuracy, eval_every, and so `trl-ext compare`) needs a reward that says which "
            f"completions are correct, and the recipe has none. Do without it. {requirements.MEASURE_ONLY_ADVICE}"
        )


def _check_without_data(args: Any, lacks_held_out: bool) -> None:
    if args.max_steps <= 0:
        raise UsageError("Without a dataset, the environment makes up tasks without end. Set max_steps.")
    if lacks_held_out:
        raise UsageError(
            "Held-out accuracy needs tasks that stay the same. Set eval_dataset_name to data with a row for each, "
            "such as a seed for the environment's reset."
        )


def _held_out_in_use(held_out: Any, args: Any, extras: schema.ExtraKeys) -> Any:
    """The held-out rows that are used. TRL's own evaluation does not keep to eval_limit."""
    if extras.eval_limit is None or args.eval_strategy != "no":
        return held_out
    return held_out.take(min(extras.eval_limit, len(held_out)) if isinstance(held_out, Sized) else extras.eval_limit)


def _build_grpo_config(values: Mapping[str, Any], processes: int | None) -> Any:
    # Where TRL's class will do it is kept, so that training_args.bin can be read without trl-ext.
    kind = GRPOConfig if values.get("num_generations") == 1 else trl_api.TrlGRPOConfig
    if processes is None:
        return schema.build_section(kind, values)
    as_if_launched = type("GRPOConfig", (kind,), {"world_size": processes})
    return schema.build_section(
        as_if_launched, {key: value for key, value in values.items() if key not in _NEED_A_LAUNCH}
    )


def train_job(job: Job) -> None:
    if job.args.eval_strategy == "no":  # the trainer gives every other warning, but it does not get the held-out set
        job.log_length_warnings([lengths.HELD_OUT])
    with job.output.claim(Ranks(job.args.distributed_state)) as make_room:
        _train(job, make_room)


def _train(job: Job, make_room: Callable[[], None] | None) -> None:
    trainer, args = job.build_trainer(), job.args
    session = get_session(trainer)
    resume, evaluation = args.resume_from_checkpoint, job.evaluation
    if resume and job.output.find_resumed_records() is None:
        trainer.accelerator.print("trl-ext: the checkpoint has no run folder, so tokens and seconds count from here.")
    evaluate = None if evaluation is None else lambda: evaluation(session)
    recipe = loader.resolve_paths(job.values, Path())
    recording = RunRecorder(session, job.output, make_room, recipe, evaluate, job.extras.eval_every)
    trainer.add_callback(recording)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(args.output_dir)
    trainer.save_state()
    recording.finish()
    trainer.accelerator.print(f"Saved the {'adapter' if job.model_args.use_peft else 'model'} in {args.output_dir}")
    if recording.evals and trainer.accelerator.is_main_process:
        _print_held_out_change(recording.evals[0], recording.evals[-1])
    recording.show_findings()
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=_hub_dataset_name(job.script_args.dataset_name))
    trainer.accelerator.end_training()


def _hub_dataset_name(name: str | None) -> str | None:
    """For the model card, which is no place for a local path or a URL."""
    return name if name and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) and not Path(name).exists() else None


def _print_held_out_change(first: dict[str, Any], last: dict[str, Any]) -> None:
    print_summary(last)
    before, after = (summary["overall"].get("pass@1", {"mean": 0})["mean"] for summary in (first, last))
    print(f"Held-out pass@1: {before:.3f} at step {first['step']}, {after:.3f} after training")
    start, end = (statistics.scored_rewards(summary).get(statistics.TOTAL_REWARD) for summary in (first, last))
    if start and end and any(map(statistics.has_graded_reward, (first, last))):
        before, after = start["overall"]["mean"], end["overall"]["mean"]
        places = statistics.decimal_places(before, after)
        print(f"Held-out mean reward: {before:.{places}f} at step {first['step']}, {after:.{places}f} after training")
