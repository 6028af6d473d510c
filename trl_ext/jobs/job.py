"""A recipe, checked as far as it can be without weights, and ready to become a trainer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trl_ext.adapter import scores, seams, stock, support
from trl_ext.adapter.trainer import GRPOTrainer
from trl_ext.engine.discovery import resolve
from trl_ext.engine.pipeline import Pipeline
from trl_ext.errors import UsageError
from trl_ext.fast import paths
from trl_ext.jobs import model_checks, models, output
from trl_ext.jobs.device import machine_defaults
from trl_ext.jobs.evaluation import Evaluation
from trl_ext.recipe import data, reward_funcs, schema

_NEED_A_LAUNCH = ("deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend")


@dataclass(frozen=True)
class Job:
    values: dict[str, Any]
    args: Any
    model: Any
    script: Any
    extras: schema.Extras
    reward_funcs: list[Any]
    train_set: Any
    held_out: Any
    evaluation: Evaluation | None
    pipeline: Pipeline
    """The plugins, set up. The trainer builds its own."""

    def trainer(self) -> GRPOTrainer:
        try:
            return GRPOTrainer(
                **models.trainer_arguments(self.args, self.model),
                reward_funcs=list(self.reward_funcs),
                args=self.args,
                train_dataset=self.train_set,
                eval_dataset=self.held_out if self.args.eval_strategy != "no" else None,
                plugins=self.extras.plugins,
                fast=self.extras.fast,
                correctness_reward=self.extras.correctness_reward,
                correct_threshold=self.extras.correct_threshold,
            )
        except (OSError, ValueError) as error:  # how transformers and TRL refuse files and settings
            raise UsageError(str(error)) from error


def prepare(
    values: Mapping[str, Any],
    offline: bool = False,
    quiet: bool = False,
    processes: int | None = None,
    training: bool = True,
) -> Job:
    """The quickest checks come first.

    `offline` skips those that need the model, the data or the machine, and `quiet` holds the plugins' warnings back.
    `processes` checks for a launch of that size which has not happened yet; the result is then not for training.
    Without `training`, a job that evaluates needs no training data.
    """
    seams.check_methods()
    values = schema.validate(values)
    extras: schema.Extras = schema.build(schema.Extras, values)
    plugins = resolve(extras.plugins)
    paths.wanted(extras.fast)
    script, model, mixture = (
        schema.build(s, values) for s in (stock.GRPOScriptArguments, stock.ModelConfig, stock.DatasetMixtureConfig)
    )
    args = _config(machine_defaults(values) | values, processes)
    args.model_init_kwargs = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
        **({"device_map": "cpu"} if args.use_cpu and (model.load_in_4bit or model.load_in_8bit) else {}),
        **(args.model_init_kwargs or {}),
    }
    funcs = reward_funcs.load(script)
    scores.correctness_index(scores.reward_names(funcs), extras.correctness_reward)
    model_checks.check_settings(args, model, len(funcs), training)
    evaluates = bool(extras.eval_accuracy or extras.eval_every)
    only_evaluates = evaluates and not training
    if not script.dataset_name and not mixture.datasets and not (only_evaluates and extras.eval_dataset_name):
        raise UsageError(f"The recipe names no data. Set {'eval_' * only_evaluates}dataset_name.")

    train_set = held_out = None
    if not (offline and data.needs_download(script, mixture)):
        if only_evaluates:
            train_set = held_out = data.load_held_out(script, mixture, extras)
        else:
            train_set, held_out = data.load(script, mixture, extras, evaluates or args.eval_strategy != "no")
        for dataset in (train_set, held_out) if held_out is not None else (train_set,):
            reward_funcs.check_row(funcs, next(iter(dataset)))
        if not hasattr(train_set, "__len__") and args.max_steps <= 0:
            raise UsageError("A streamed dataset has no length. Set max_steps.")
    support.refuse_plugins(plugins, support.unsupported(args, train_set, {}))
    pipeline = Pipeline(plugins, args, train_set, quiet)
    model_checks.check_reference(args, model, pipeline.uses_reference)
    evaluation = Evaluation(extras, args, held_out) if evaluates else None
    if not offline:
        model_checks.check_machine(args, model)
        output.check(args, model.model_name_or_path, extras.overwrite_output_dir)
        model_checks.check_model(args, model, next(iter(train_set or ()))["prompt"])
    return Job(values, args, model, script, extras, funcs, train_set, held_out, evaluation, pipeline)


def _config(values: Mapping[str, Any], processes: int | None) -> Any:
    if processes is None:
        return schema.build(stock.GRPOConfig, values)
    as_if_launched = type("GRPOConfig", (stock.GRPOConfig,), {"world_size": processes})
    return schema.build(as_if_launched, {key: value for key, value in values.items() if key not in _NEED_A_LAUNCH})
