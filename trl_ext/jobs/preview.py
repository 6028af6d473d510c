"""Prints what a job will do when it is trained. No weights are loaded."""

import logging
import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from trl_ext.backend.tokenization_context import find_context_limit
from trl_ext.backend.tokenization_weightless import TokenizerOnlyTrainer
from trl_ext.backend.tools import DEFAULT_TOOL_TIMEOUT
from trl_ext.jobs import context_estimate as rehearsal
from trl_ext.jobs import model_costs, solution_scores
from trl_ext.jobs.job import Job
from trl_ext.pipeline.hooks import HOOKS
from trl_ext.pipeline.prompt_sampler import Schedule
from trl_ext.preflight import lengths as fitting
from trl_ext.preflight.lengths import LengthChecker
from trl_ext.utils.images import has_images
from trl_ext.utils.text import print_table, sanitise_text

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
    if choosers := fitting.prompt_selecting_plugins(pipeline):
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
    if models := model_costs._describe_auxiliary_models(job):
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
    for fit in job.length_reports:
        _print_line(fit.summary)


def _show_context_needs(job: Job, policy: TokenizerOnlyTrainer) -> None:
    """Users size vLLM's context for a prompt and a completion, and plugins put whole attempts into their prompts."""
    if not job.args.use_vllm or job.args.max_completion_length is None:
        return
    if job.agent_parts.agent.environment:
        _print_line("Context for plugins: not measured, since the environment adds to the prompts")
        return
    context = find_context_limit(policy.config, job.args)
    for name, need in rehearsal.estimate_context_needs(job, policy).items():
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
    present, columns = next(iter(job.train_set)), fitting.solution_columns(job.pipeline)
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
    result = solution_scores.score_solutions(job, policy, column)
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
