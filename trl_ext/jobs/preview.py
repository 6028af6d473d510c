"""Prints what a job would do if it were trained, for `trl-ext check`. No weights are loaded.

The preview covers the schedule, the rewards, the plugins and their costs, one rendered prompt, and what fits the
context. It ends with the rewards' scores for the dataset's own solutions, which ought to count as correct.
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
from trl_ext.jobs.vllm_plan import print_vllm_plan
from trl_ext.pipeline.hooks import HOOKS
from trl_ext.pipeline.prompt_sampler import Schedule
from trl_ext.pipeline.requirements import round_threshold
from trl_ext.preflight import lengths
from trl_ext.preflight.lengths import LengthChecker
from trl_ext.preflight.teachers import TeacherInfo
from trl_ext.utils.images import has_images
from trl_ext.utils.text import print_table, sanitise_text

logger = logging.getLogger("trl_ext")

_MAX_SOLUTIONS = 32
"""The most solutions that are scored. The number is small because a reward may call a paid judge."""


def print_preview(job: Job) -> None:
    """Print the preview. The parts that need the tokenizer are skipped for a job that was prepared offline."""
    _print_line(f"Model: {job.model_args.model_name_or_path}{' with LoRA' if job.model_args.use_peft else ''}")
    _show_schedule(job)
    if job.has_rewards:
        print_table(("reward", "weight"), [(name, f"{weight:g}") for name, weight in job.reward_weights.items()])
    _print_line(job.describe_correctness())
    _show_agent(job)
    _show_plugins(job)
    print_vllm_plan(job)
    if job.policy is not None:
        _show_prompts(job, job.policy)
        _show_context_needs(job, job.policy)
        _show_solutions(job, job.policy)
    print()


def _print_line(text: str) -> None:
    print(sanitise_text(text), flush=True)  # flushed to stay in order with the warnings on stderr


def _pluralise(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


# The schedule, the agent and the plugins


def _show_schedule(job: Job) -> None:
    pipeline, args = job.pipeline, job.args
    size = "" if pipeline.dataset_size is None or not job.has_data else f", out of {pipeline.dataset_size:,}"
    _print_line(
        f"Batch: {pipeline.batch_prompts} prompts{size}, with {_pluralise(args.num_generations, 'rollout')} each"
    )
    if pipeline.dataset_size is None and args.max_steps <= 0:
        _print_line(f"Steps: {args.num_train_epochs:g} epochs (num_train_epochs), whose length depends on the data")
        return
    schedule = Schedule.from_args(args, pipeline.dataset_size)
    _print_line(f"Steps: {schedule.steps:,}, on {_pluralise(schedule.batches, 'batch', 'batches')}")
    visits = "" if job.train_set is None else f" {_describe_visits(schedule)}"
    if not job.has_data:
        visits = " The environment generates a task at each reset."
    if selectors := lengths.prompt_selecting_plugins(pipeline):
        visits += (
            f" That is before {' and '.join(selectors)}, which may choose other prompts, or a different number of them."
        )
    rollouts = schedule.total_prompts * args.num_generations
    _print_line(f"Prompts: {schedule.total_prompts:,} are sampled, for {rollouts:,} rollouts.{visits}")


def _describe_visits(schedule: Schedule) -> str:
    """Return a sentence that says how often each prompt is seen."""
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
    times = _pluralise(most, "time") if least == most else f"{least:,} or {most:,} times"
    if left_out:
        return f"Each is seen {times}, but the last {left_out:,} never: too few for a batch."
    return f"Each is seen {times}."


def _show_agent(job: Job) -> None:
    parts, timeout = job.agent_parts, job.extras.tool_timeout or DEFAULT_TOOL_TIMEOUT
    if parts.environments:
        _print_line(
            f"Environment: {', '.join(dict.fromkeys(environment.name for environment in parts.environments.values()))}"
        )
    if parts.tools:
        names = ", ".join(dict.fromkeys(tool.__name__ for tool in parts.tools))
        _print_line(f"Tools: {names}. A call may take {timeout:g} s (tool_timeout).")
    if parts.agent.rollout_func:
        _print_line(f"Rollouts: from {job.extras.rollout_func}, which is not called here")


def _show_plugins(job: Job) -> None:
    pipeline = job.pipeline
    stages = [(hook, ", ".join(plugins)) for hook in HOOKS[1:-1] if (plugins := pipeline.plugins_with(hook))]
    if stages:
        print_table(("stage", "plugins, in order"), stages)
    costs = [f"{name}: {needs.cost}" for name, needs in pipeline.registry.needs.items() if needs.cost]
    print("Extra generation and passes:", *costs or ["none"], sep="\n  " if costs else " ")
    if models := _describe_auxiliary_models(job):
        print("Auxiliary models:", *map(sanitise_text, models), sep="\n  ")


def _describe_auxiliary_models(job: Job) -> list[str]:
    """Return a line for each auxiliary model of each plugin. Plugins that name the same frozen model share it."""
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
    """Say what kind of model this is, and what it takes in memory and in checkpoints."""
    has_adapter = trains_adapter(job.model_args)
    weights = "the adapter" if has_adapter else f"the policy{_describe_size(job.policy and job.policy.config)}"
    if isinstance(model, MovingAverage):
        return f"a moving average, which is a float32 copy of {weights}, in memory and in each checkpoint"
    if not isinstance(model, Frozen):
        return f"a snapshot, which is a copy of {weights}, in memory and in each checkpoint"
    if model.source is None:
        memory = "no second model under LoRA" if has_adapter else f"a copy of {weights}"
        return f"the reference model, which takes {memory}"
    teacher = job.teachers.get(model.source, TeacherInfo())
    if model.is_served:
        limit = f", for sequences of fewer than {teacher.context:,} tokens" if teacher.context else ""
        return f"the server at {model.source}, which takes no memory here{limit}"
    return f"{model.source}{_describe_size(teacher.config)}, frozen, in memory beside the policy"


def _describe_size(config: Any) -> str:
    """Return the model's size in brackets, or an empty string if `config` is None or names an unknown class."""
    count = count_parameters(config)
    return "" if count is None else f" ({count:,} parameters, {2 * count / 1e9:.3g} GB in 16 bits)"


# Prompts


def _show_prompts(job: Job, policy: TokenizerOnlyTrainer) -> None:
    row, agent = next(iter(job.train_set)), job.agent_parts.agent
    reader = "the policy would read it without the rollout_func" if agent.rollout_func else "the policy reads it"
    _print_line(f"\nThe first row's prompt, as {reader}:")
    if agent.environment:
        row = job.agent_parts.with_first_observation(row)
    for line in _render_prompt(policy, row).split("\n"):
        _print_line(f"  | {line}")
    print()
    for report in job.length_reports.values():
        _print_line(report.summary)


def _render_prompt(policy: TokenizerOnlyTrainer, row: Mapping[str, Any]) -> str:
    """Return the row's prompt as the policy reads it."""
    if has_images(row) and not isinstance(row["prompt"], str):
        return policy.render_prompt_with_images(row)
    ids = LengthChecker.from_policy(policy).prompt_ids(row, 0)
    return str(policy.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _show_context_needs(job: Job, policy: TokenizerOnlyTrainer) -> None:
    """Print the context that each plugin needs, and warn if vLLM's is shorter.

    Users size vLLM's context for a prompt and one completion, but some plugins put whole completions into their
    prompts.
    """
    if not job.args.use_vllm or job.args.max_completion_length is None:
        return
    if job.agent_parts.agent.environment:
        _print_line("Context for plugins: not measured, since the environment adds to the prompts")
        return
    context = find_context_limit(policy.config, job.args)
    for name, need in context_estimate.estimate_context_needs(job, policy).items():
        if need is None:
            _print_line(f"Context for {name}: not measured, since it failed in a dry run on synthetic rollouts")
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


# The dataset's solutions


def _show_solutions(job: Job, policy: TokenizerOnlyTrainer) -> None:
    """Print whether the dataset's solutions fit `max_completion_length`, and how the rewards score them."""
    first_row, columns = next(iter(job.train_set)), lengths.solution_columns(job.pipeline)
    if has_images(first_row):
        return
    if not columns and "solution" in first_row:
        columns = {"solution": []}
    for column, plugins in columns.items():
        report = LengthChecker.from_policy(policy).check_solutions(job.train_set, column, plugins)
        _print_line(report.summary)
        if report.warning:
            logger.warning(report.warning)
    if not job.has_rewards:
        return
    if job.agent_parts.agent.environment:  # an environment can score only the episodes that ran in it
        return
    for column in columns:
        _show_scores(job, policy, column, expect_correct=True)
    if not columns and "answer" in first_row:  # a bare answer need not be in the form that a reward asks for
        _show_scores(job, policy, "answer", expect_correct=False)


def _show_scores(job: Job, policy: TokenizerOnlyTrainer, column: str, expect_correct: bool) -> None:
    """Print how the rewards score `column`, and warn if the correctness reward cannot score it.

    With `expect_correct`, also warn if any of it is scored as wrong.
    """
    result = score_solutions(job, policy, column)
    if result is None:
        return
    total = len(result.rows)
    _print_line(f"\nThe rewards, given the {column!r} of {_pluralise(total, 'row')} as the completion:")
    if result.scores:
        rows = [(name, *_summarise_scores(scores)) for name, scores in result.scores.items()]
        print_table(("reward", "least", "mean", "most", "unscorable"), rows)
    for name, reason in result.failures.items():
        _print_line(f"{name!r} gave no scores: {reason}")
    reward, threshold = job.correctness_reward, job.extras.correct_threshold
    if reward not in result.scores:
        return
    scores = dict(zip(result.rows, result.scores[reward], strict=True))
    unscorable = [row for row, score in scores.items() if math.isnan(score)]
    wrong = [row for row, score in scores.items() if score < round_threshold(threshold)]
    _print_line(f"{reward!r} finds {total - len(wrong) - len(unscorable)} of the {total} correct.")
    if unscorable:
        logger.warning(
            f"The correctness reward {reward!r} cannot score {len(unscorable)} of {total} of the dataset's own "
            f"{column!r}, such as row {unscorable[0]:,} (counted from 0). Check answer_column and correctness_reward."
        )
    if wrong and expect_correct:
        logger.warning(
            f"The correctness reward {reward!r} finds {len(wrong)} of {total} of the dataset's own {column!r} wrong: "
            f"row {wrong[0]:,} (counted from 0) scores {scores[wrong[0]]:g}, below correct_threshold ({threshold:g}). "
            "Check correct_threshold, correctness_reward, answer_column and solution_column."
        )


def _summarise_scores(scores: list[float]) -> tuple[str, ...]:
    """Return the minimum, the mean, the maximum and the number of unscorable completions, as table cells."""
    known = [score for score in scores if not math.isnan(score)]
    figures = [f"{statistic(known):.3g}" if known else "" for statistic in (min, statistics.mean, max)]
    return *figures, str(len(scores) - len(known))


@dataclass(frozen=True)
class SolutionScores:
    """What the reward functions made of a sample of the dataset's solutions."""

    rows: list[int]
    """The index of each solution's row in the dataset."""
    scores: dict[str, list[float]]
    """The scores, by reward function. NaN stands for a score of None."""
    failures: dict[str, str]
    """For each reward that gave no scores, the reason."""


def score_solutions(job: Job, policy: TokenizerOnlyTrainer, column: str) -> SolutionScores | None:
    """Call each reward function once, with a sample of `column` as the completions. None if no solution was found."""
    rows = _rows_with_solutions(job.train_set, column)
    if not rows:
        return None
    prompt_ids = [LengthChecker.from_policy(policy).prompt_ids(row, number) for number, row in rows.items()]
    arguments = _reward_arguments(job, policy, rows, prompt_ids, column)
    restorer = ReasoningRestorer(policy.tokenizer)
    restorer.record_prompts(prompt_ids)

    def restore_reasoning(call_arguments: dict[str, Any]) -> list[Any]:
        return restorer.restore(
            call_arguments["completions"], call_arguments["prompts"], call_arguments["completion_ids"]
        )

    result = SolutionScores(list(rows), {}, {})
    for name, function in zip(job.reward_weights, job.reward_funcs, strict=True):
        if isinstance(function, str | torch.nn.Module):
            result.failures[name] = "it is a model, and check loads no weights"
            continue
        try:
            result.scores[name] = _call_reward(
                wrap_reward_func(function, name, restore_reasoning), copy.deepcopy(arguments)
            )
        except Exception as error:  # it may need what only a run has, such as a server
            # A UsageError, such as for the wrong number of scores, would end training too. The exception is a run with
            # a rollout_func, whose extra fields are missing here.
            if isinstance(error, UsageError) and not job.agent_parts.agent.rollout_func:
                raise
            result.failures[name] = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    return result


def _rows_with_solutions(dataset: Any, column: str) -> dict[int, Mapping[str, Any]]:
    """Return a sample of the rows that have a solution, by index.

    Solutions that are episodes are left out, since scoring one would call its tools.
    """
    sizes = lengths.row_byte_sizes(dataset, column)
    rows = lengths.sample_first_rows(dataset).rows if sizes is None else lengths.sample_nonempty_rows(dataset, sizes)
    texts = {number: Group(number, row, ()).texts(column) for number, row in rows.items()}
    solved = [number for number in rows if texts[number] and decode_solution_turns(texts[number][0]) is None]
    return {number: rows[number] for number in sorted(solved[:_MAX_SOLUTIONS])}


def _reward_arguments(
    job: Job, policy: TokenizerOnlyTrainer, rows: dict[int, Mapping[str, Any]], prompt_ids: list[list[int]], column: str
) -> dict[str, Any]:
    """Return what TRL would pass to a reward function if the policy had written each row's first solution."""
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


def _call_reward(function: Any, arguments: dict[str, Any]) -> list[float]:
    """Call a reward function, which may be async, and return its scores."""
    result = function(**arguments)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    scores = [math.nan if value is None else value for value in result]
    return torch.tensor(scores, dtype=torch.float32).tolist()  # as TRL rounds them


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
