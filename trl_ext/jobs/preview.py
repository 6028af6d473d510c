"""How a recipe's rewards score the dataset's own solutions, which they ought to find correct.

What each of a plugin's other models costs, in words, for `trl-ext check`.

Prints what a job will do when it is trained. No weights are loaded.
"""

import asyncio
import copy
import inspect
import logging
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from trl_ext.api.episodes import decode_solution_turns
from trl_ext.api.plugin import AuxiliaryModel, Frozen, MovingAverage
from trl_ext.api.types import Group
from trl_ext.backend.reward_funcs import wrap_reward_func
from trl_ext.backend.tokenization import ReasoningRestorer, TokenizerOnlyTrainer, find_context_limit
from trl_ext.backend.tools import DEFAULT_TOOL_TIMEOUT
from trl_ext.errors import UsageError
from trl_ext.jobs import context_estimate
from trl_ext.jobs.job import Job
from trl_ext.jobs.model import count_parameters, trains_adapter
from trl_ext.pipeline.hooks import HOOKS
from trl_ext.pipeline.prompt_sampler import Schedule
from trl_ext.preflight import lengths
from trl_ext.preflight.lengths import LengthChecker
from trl_ext.preflight.teachers import TeacherInfo
from trl_ext.utils.images import has_images
from trl_ext.utils.text import print_table, sanitise_text

_MAX_SOLUTIONS = 32
"""A judge may charge for each."""


@dataclass(frozen=True)
class SolutionScores:
    rows: list[int]
    """The number of each solution's row."""
    scores: dict[str, list[float]]
    """By reward function. NaN stands for None."""
    failures: dict[str, str]
    """Why each of the other reward functions gave no scores."""


def score_solutions(job: Job, policy: TokenizerOnlyTrainer, column: str) -> SolutionScores | None:
    """Calls each reward function once, on a sample. None if no row that was read has a solution."""
    rows = _rows_with_solutions(job.train_set, column)
    if not rows:
        return None
    prompt_ids = [LengthChecker.from_policy(policy).prompt_ids(row, number) for number, row in rows.items()]
    arguments = _reward_arguments(job, policy, rows, prompt_ids, column)
    thoughts = ReasoningRestorer(policy.tokenizer)
    thoughts.record_prompts(prompt_ids)

    def restored(given: dict[str, Any]) -> list[Any]:
        return thoughts.restore(given["completions"], given["prompts"], given["completion_ids"])

    result = SolutionScores(list(rows), {}, {})
    for name, function in zip(job.reward_weights, job.reward_funcs, strict=True):
        if isinstance(function, str | torch.nn.Module):
            result.failures[name] = "it is a model, and check loads no weights"
            continue
        try:
            result.scores[name] = _call_reward(wrap_reward_func(function, name, restored), copy.deepcopy(arguments))
        except Exception as error:  # it may need what only a run has, such as a server
            if (
                isinstance(error, UsageError) and not job.agent_parts.agent.rollout_func
            ):  # whose fields are missing here
                raise  # as training would, for a result that is not one score for each completion
            result.failures[name] = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    return result


def _reward_arguments(
    job: Job, policy: TokenizerOnlyTrainer, rows: dict[int, Mapping[str, Any]], prompt_ids: list[list[int]], column: str
) -> dict[str, Any]:
    """What TRL would pass to a reward function, had the policy written each row's first solution."""
    completions, completion_ids = [], []
    for (number, row), ids in zip(rows.items(), prompt_ids, strict=True):
        completion_ids.append(policy.encoder.encode(row["prompt"], ids, Group(number, row, ()).texts(column)[0]))
        completions.append(policy.decode_completion(row["prompt"], ids, completion_ids[-1]))
    columns = {key: [row.get(key) for row in rows.values()] for key in next(iter(rows.values()))}
    return {key: values for key, values in columns.items() if key not in ("prompt", "completion")} | {
        "prompts": columns["prompt"],
        "completions": completions,
        "completion_ids": completion_ids,
        "trainer_state": transformers.TrainerState(
            max_steps=Schedule.from_args(job.args, job.pipeline.dataset_size).steps
        ),
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _rows_with_solutions(dataset: Any, column: str) -> dict[int, Mapping[str, Any]]:
    """Not those whose solution is an episode: to score it, its tools would have to be called."""
    sizes = lengths.row_byte_sizes(dataset, column)
    rows = lengths.sample_first_rows(dataset).rows if sizes is None else lengths.sample_nonempty_rows(dataset, sizes)
    texts = {number: Group(number, row, ()).texts(column) for number, row in rows.items()}
    solved = [number for number in rows if texts[number] and decode_solution_turns(texts[number][0]) is None]
    return {number: rows[number] for number in sorted(solved[:_MAX_SOLUTIONS])}


def _call_reward(function: Any, arguments: dict[str, Any]) -> list[float]:
    result = function(**arguments)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    scores = [math.nan if value is None else value for value in result]
    return torch.tensor(scores, dtype=torch.float32).tolist()  # as TRL rounds them


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _describe_auxiliary_models(job: Job) -> list[str]:
    """One for each model of each plugin. A frozen model that several name is paid for once."""
    result: list[str] = []
    owners: dict[Frozen, str] = {}
    for plugin, needs in job.pipeline.registry.needs.items():
        for name, model in (needs.models or {}).items():
            owner = owners.setdefault(model, f"{plugin}'s {name}") if isinstance(model, Frozen) else None
            is_shared = owner not in (None, f"{plugin}'s {name}")
            result.append(
                f"{plugin}'s {name}: {f'the same as {owner}' if is_shared else _describe_model_cost(model, job)}"
            )
    return result


def _describe_model_cost(model: AuxiliaryModel, job: Job) -> str:
    is_adapted = trains_adapter(job.model_args)
    weights = "the adapter" if is_adapted else f"the policy{_describe_size(job.policy and job.policy.config)}"
    if isinstance(model, MovingAverage):
        return f"a moving average, which is a float32 copy of {weights}, in memory and in each checkpoint"
    if not isinstance(model, Frozen):
        return f"a snapshot, which is a copy of {weights}, in memory and in each checkpoint"
    if model.source is None:
        memory = "no second model under LoRA" if is_adapted else f"a copy of {weights}"
        return f"the reference model, which takes {memory}"
    found = job.teachers.get(model.source, TeacherInfo())
    if model.is_served:
        limit = f", for rows of fewer than {found.context:,} tokens" if found.context else ""
        return f"the server at {model.source}, which takes no memory here{limit}"
    return f"{model.source}{_describe_size(found.config)}, frozen, in memory beside the policy"


def _describe_size(config: Any) -> str:
    """Return the model's size in brackets, or an empty string if `config` is None or names an unknown class."""
    count = count_parameters(config)
    return "" if count is None else f" ({count:,} parameters, {2 * count / 1e9:.3g} GB in 16 bits)"


logger = logging.getLogger("trl_ext")


def print_preview(job: Job) -> None:
    _print_line(f"Model: {job.model_args.model_name_or_path}{' with LoRA' if job.model_args.use_peft else ''}")
    _show_schedule(job)
    if job.has_rewards:
        print_table(("reward", "weight"), [(name, f"{weight:g}") for name, weight in job.reward_weights.items()])
    _print_line(job.describe_correctness())
    _show_agent(job)
    _show_plugins(job)
    if job.policy is not None:
        _show_prompts(job, job.policy)
        _show_context_needs(job, job.policy)
        _show_solutions(job, job.policy)
    print()


def _print_line(text: str) -> None:
    print(sanitise_text(text), flush=True)  # so that it keeps its place among the warnings


def _pluralize(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def _show_schedule(job: Job) -> None:
    pipeline, args = job.pipeline, job.args
    size = "" if pipeline.dataset_size is None or not job.has_data else f", out of {pipeline.dataset_size:,}"
    _print_line(
        f"Batch: {pipeline.batch_prompts} prompts{size}, with {_pluralize(args.num_generations, 'rollout')} each"
    )
    if pipeline.dataset_size is None and args.max_steps <= 0:
        _print_line(f"Steps: those of {args.num_train_epochs:g} epochs (num_train_epochs), which depend on the data")
        return
    schedule = Schedule.from_args(args, pipeline.dataset_size)
    _print_line(f"Steps: {schedule.steps:,}, on {_pluralize(schedule.batches, 'batch', 'batches')}")
    visits = "" if job.train_set is None else f" {_describe_visits(schedule)}"
    if not job.has_data:
        visits = " The environment makes up a task at each reset."
    if choosers := lengths.prompt_selecting_plugins(pipeline):
        visits += f" That is before {' and '.join(choosers)}, which may draw other prompts, or another number of them."
    _print_line(
        f"Prompts: {schedule.total_prompts:,} are drawn, for {schedule.total_prompts * args.num_generations:,} rollouts.{visits}"
    )


def _describe_visits(schedule: Schedule) -> str:
    """How often each prompt is seen."""
    if schedule.dataset_size is None:
        return "They come from a stream, which starts again if it ends."
    left_out = schedule.dataset_size % schedule.batch_prompts
    per_epoch = schedule.dataset_size - left_out
    least, most = schedule.total_prompts // per_epoch, math.ceil(schedule.total_prompts / per_epoch)
    if most == 1 and schedule.total_prompts < schedule.dataset_size:
        return f"Each of those is seen once, and the other {schedule.dataset_size - schedule.total_prompts:,} never."
    if left_out and schedule.shuffles:
        return (
            f"Each is seen up to {most:,} times, and {schedule.total_prompts / schedule.dataset_size:.3g} on average: "
            f"every epoch leaves out {left_out:,}, too few for a batch."
        )
    times = _pluralize(most, "time") if least == most else f"{least:,} or {most:,} times"
    if left_out:
        return f"Each is seen {times}, but the last {left_out:,} never: too few for a batch."
    return f"Each is seen {times}."


def _show_agent(job: Job) -> None:
    parts, limit = job.agent_parts, job.extras.tool_timeout or DEFAULT_TOOL_TIMEOUT
    if parts.environments:
        _print_line(f"Environment: {', '.join(dict.fromkeys(own.name for own in parts.environments.values()))}")
    if parts.tools:
        names = ", ".join(dict.fromkeys(tool.__name__ for tool in parts.tools))
        _print_line(f"Tools: {names}. A call may take {limit:g} s (tool_timeout).")
    if parts.agent.rollout_func:
        _print_line(f"Rollouts: from {job.extras.rollout_func}, which is not called here")


def _show_plugins(job: Job) -> None:
    pipeline = job.pipeline
    stages = [(hook, ", ".join(owners)) for hook in HOOKS[1:-1] if (owners := pipeline.plugins_with(hook))]
    if stages:
        print_table(("stage", "plugins, in order"), stages)
    extra = [f"{name}: {needs.cost}" for name, needs in pipeline.registry.needs.items() if needs.cost]
    print("Extra generation and passes:", *extra or ["none"], sep="\n  " if extra else " ")
    if models := _describe_auxiliary_models(job):
        print("Other models:", *map(sanitise_text, models), sep="\n  ")


def _show_prompts(job: Job, policy: TokenizerOnlyTrainer) -> None:
    row, agent = next(iter(job.train_set)), job.agent_parts.agent
    reader = "the policy would read it without the rollout_func" if agent.rollout_func else "the policy reads it"
    _print_line(f"\nThe first row's prompt, as {reader}:")
    for line in _render_prompt(policy, job.agent_parts.with_first_observation(row) if agent.environment else row).split(
        "\n"
    ):
        _print_line(f"  | {line}")
    print()
    for fit in job.length_reports.values():
        _print_line(fit.summary)


def _show_context_needs(job: Job, policy: TokenizerOnlyTrainer) -> None:
    """Users size vLLM's context for a prompt and a completion, and plugins put whole attempts into their prompts."""
    if not job.args.use_vllm or job.args.max_completion_length is None:
        return
    if job.agent_parts.agent.environment:
        _print_line("Context for plugins: not measured, since the environment adds to the prompts")
        return
    context = find_context_limit(policy.config, job.args)
    for name, need in context_estimate.estimate_context_needs(job, policy).items():
        if need is None:
            _print_line(f"Context for {name}: not measured, since it did not run on made-up rows")
            continue
        _print_line(f"Context for {name}: about {need.total:,} tokens at most, with a prompt of {need.prompt:,}")
        if context and need.total > context.tokens:
            outcome = "Its longest completions will be cut"
            if need.prompt >= context.tokens:
                outcome = "Its longest requests will be skipped, and others cut"
            logger.warning(
                f"{name} may need about {need.total:,} tokens, which is more than {context.description}. {outcome}. "
                f"Lower max_completion_length, or {context.fix}."
            )
    if job.args.vllm_mode == "server":
        _print_line("The server's --max-model-len is not known here. Completions are cut there.")


def _show_solutions(job: Job, policy: TokenizerOnlyTrainer) -> None:
    present, columns = next(iter(job.train_set)), lengths.solution_columns(job.pipeline)
    if has_images(present):
        return
    if not columns and "solution" in present:
        columns = {"solution": []}
    for column, plugins in columns.items():
        fit = LengthChecker.from_policy(policy).check_solutions(job.train_set, column, plugins)
        _print_line(fit.summary)
        if fit.warning:
            logger.warning(fit.warning)
    if not job.has_rewards:
        return
    if job.agent_parts.agent.environment:  # which scores only the episodes that were played in it
        return
    for column in columns:
        _show_scores(job, policy, column, are_worked=True)
    if not columns and "answer" in present:  # a bare answer need not be in the form that a reward asks for
        _show_scores(job, policy, "answer", are_worked=False)


def _show_scores(job: Job, policy: TokenizerOnlyTrainer, column: str, are_worked: bool) -> None:
    result = score_solutions(job, policy, column)
    if result is None:
        return
    total = len(result.rows)
    _print_line(f"\nThe rewards, given the {column!r} of {_pluralize(total, 'row')} as the completion:")
    if result.scores:
        rows = [(name, *_summarize_scores(scores)) for name, scores in result.scores.items()]
        print_table(("reward", "least", "mean", "most", "unscorable"), rows)
    for name, reason in result.failures.items():
        _print_line(f"{name!r} gave no scores: {reason}")
    decider, threshold = job.correctness_reward, job.extras.correct_threshold
    if decider not in result.scores:
        return
    scores = dict(zip(result.rows, result.scores[decider], strict=True))
    unscorable = [row for row, score in scores.items() if math.isnan(score)]
    wrong = [row for row, score in scores.items() if score < float(np.float32(threshold))]  # as scores are rounded
    _print_line(f"{decider!r} finds {total - len(wrong) - len(unscorable)} of the {total} correct.")
    if unscorable:
        logger.warning(
            f"The deciding reward {decider!r} cannot score {len(unscorable)} of {total} of the dataset's own "
            f"{column!r}, such as row {unscorable[0]:,} (counted from 0). Check answer_column and correctness_reward."
        )
    if wrong and are_worked:
        logger.warning(
            f"The deciding reward {decider!r} finds {len(wrong)} of {total} of the dataset's own {column!r} wrong: "
            f"row {wrong[0]:,} (counted from 0) scores {scores[wrong[0]]:g}, below correct_threshold ({threshold:g}). "
            "Check correct_threshold, correctness_reward, answer_column and solution_column."
        )


def _summarize_scores(scores: list[float]) -> tuple[str, ...]:
    known = [score for score in scores if not math.isnan(score)]
    figures = [f"{figure(known):.3g}" if known else "" for figure in (min, statistics.mean, max)]
    return *figures, str(len(scores) - len(known))


def _render_prompt(policy: TokenizerOnlyTrainer, row: Mapping[str, Any]) -> str:
    """Return the row's prompt as the policy reads it."""
    if has_images(row) and not isinstance(row["prompt"], str):
        return policy.render_prompt_with_images(row)
    ids = LengthChecker.from_policy(policy).prompt_ids(row, 0)
    return str(policy.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
