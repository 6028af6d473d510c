"""Prints what a job will do when it is trained. No weights are loaded."""

import logging
import math
import statistics

import numpy as np

from trl_ext.adapter import fitting
from trl_ext.adapter.backend.tools import DEFAULT_TIMEOUT
from trl_ext.adapter.backend.weightless import Weightless
from trl_ext.adapter.context import context_of
from trl_ext.engine.hooks import HOOKS
from trl_ext.engine.schedule import Schedule
from trl_ext.images import has_images
from trl_ext.jobs import model_costs, rehearsal, solution_scores
from trl_ext.jobs.job import Job
from trl_ext.terminal import print_table, printable

logger = logging.getLogger("trl_ext")


def show(job: Job) -> None:
    _say(f"Model: {job.model.model_name_or_path}{' with LoRA' if job.model.use_peft else ''}")
    _show_schedule(job)
    if job.has_rewards:
        print_table(("reward", "weight"), [(name, f"{weight:g}") for name, weight in job.reward_weights.items()])
    _say(job.describe_verdict())
    _show_agent(job)
    _show_plugins(job)
    if job.policy is not None:
        _show_prompts(job, job.policy)
        _show_context_needs(job, job.policy)
        _show_solutions(job, job.policy)
    print()


def _say(text: str) -> None:
    print(printable(text), flush=True)  # so that it keeps its place among the warnings


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def _show_schedule(job: Job) -> None:
    pipeline, args = job.pipeline, job.args
    size = "" if pipeline.size is None or not job.has_data else f", out of {pipeline.size:,}"
    _say(f"Batch: {pipeline.batch_prompts} prompts{size}, with {_count(args.num_generations, 'rollout')} each")
    if pipeline.size is None and args.max_steps <= 0:
        _say(f"Steps: those of {args.num_train_epochs:g} epochs (num_train_epochs), which depend on the data")
        return
    schedule = Schedule.of(args, pipeline.size)
    _say(f"Steps: {schedule.steps:,}, on {_count(schedule.batches, 'batch', 'batches')}")
    visits = "" if job.train_set is None else f" {_visits(schedule)}"
    if not job.has_data:
        visits = " The environment makes up a task at each reset."
    if choosers := fitting.prompt_choosers(pipeline):
        visits += f" That is before {' and '.join(choosers)}, which may draw other prompts, or another number of them."
    _say(f"Prompts: {schedule.draws:,} are drawn, for {schedule.draws * args.num_generations:,} rollouts.{visits}")


def _visits(schedule: Schedule) -> str:
    """How often each prompt is seen."""
    if schedule.size is None:
        return "They come from a stream, which starts again if it ends."
    left_out = schedule.size % schedule.batch_prompts
    per_epoch = schedule.size - left_out
    least, most = schedule.draws // per_epoch, math.ceil(schedule.draws / per_epoch)
    if most == 1 and schedule.draws < schedule.size:
        return f"Each of those is seen once, and the other {schedule.size - schedule.draws:,} never."
    if left_out and schedule.shuffles:
        return (
            f"Each is seen up to {most:,} times, and {schedule.draws / schedule.size:.3g} on average: "
            f"every epoch leaves out {left_out:,}, too few for a batch."
        )
    times = _count(most, "time") if least == most else f"{least:,} or {most:,} times"
    if left_out:
        return f"Each is seen {times}, but the last {left_out:,} never: too few for a batch."
    return f"Each is seen {times}."


def _show_agent(job: Job) -> None:
    parts, limit = job.parts, job.extras.tool_timeout or DEFAULT_TIMEOUT
    if parts.environments:
        _say(f"Environment: {', '.join(dict.fromkeys(own.name for own in parts.environments.values()))}")
    if parts.tools:
        names = ", ".join(dict.fromkeys(tool.__name__ for tool in parts.tools))
        _say(f"Tools: {names}. A call may take {limit:g} s (tool_timeout).")
    if parts.agent.rollout_func:
        _say(f"Rollouts: from {job.extras.rollout_func}, which is not called here")


def _show_plugins(job: Job) -> None:
    pipeline = job.pipeline
    stages = [(hook, ", ".join(owners)) for hook in HOOKS[1:-1] if (owners := pipeline.owners(hook))]
    if stages:
        print_table(("stage", "plugins, in order"), stages)
    extra = [f"{name}: {needs.cost}" for name, needs in pipeline.roster.needs.items() if needs.cost]
    print("Extra generation and passes:", *extra or ["none"], sep="\n  " if extra else " ")
    if models := model_costs.lines(job):
        print("Other models:", *map(printable, models), sep="\n  ")


def _show_prompts(job: Job, policy: Weightless) -> None:
    row, agent = next(iter(job.train_set)), job.parts.agent
    reader = "the policy would read it without the rollout_func" if agent.rollout_func else "the policy reads it"
    _say(f"\nThe first row's prompt, as {reader}:")
    for line in policy.render(job.parts.observed(row) if agent.environment else row).split("\n"):
        _say(f"  | {line}")
    print()
    for fit in job.prompt_fits:
        _say(fit.summary)


def _show_context_needs(job: Job, policy: Weightless) -> None:
    """Users size vLLM's context for a prompt and a completion, and plugins put whole attempts into their prompts."""
    if not job.args.use_vllm or job.args.max_completion_length is None:
        return
    if job.parts.agent.environment:
        _say("Context for plugins: not measured, since the environment adds to the prompts")
        return
    context = context_of(policy.config, job.args)
    for name, need in rehearsal.context_needs(job, policy).items():
        if need is None:
            _say(f"Context for {name}: not measured, since it did not run on made-up rows")
            continue
        _say(f"Context for {name}: about {need.total:,} tokens at most, with a prompt of {need.prompt:,}")
        if context and need.total > context.tokens:
            outcome = "Its longest completions will be cut"
            if need.prompt >= context.tokens:
                outcome = "Its longest requests will be skipped, and others cut"
            logger.warning(
                f"{name} may need about {need.total:,} tokens, which is more than {context.name}. {outcome}. "
                f"Lower max_completion_length, or {context.cure}."
            )
    if job.args.vllm_mode == "server":
        _say("The server's --max-model-len is not known here. Completions are cut there.")


def _show_solutions(job: Job, policy: Weightless) -> None:
    present, columns = next(iter(job.train_set)), fitting.solution_columns(job.pipeline)
    if has_images(present):
        return
    if not columns and "solution" in present:
        columns = {"solution": []}
    for column, plugins in columns.items():
        fit = policy.ruler.solutions(job.train_set, column, plugins)
        _say(fit.summary)
        if fit.warning:
            logger.warning(fit.warning)
    if not job.has_rewards:
        return
    if job.parts.agent.environment:  # which scores only the episodes that were played in it
        return
    for column in columns:
        _show_scores(job, policy, column, are_worked=True)
    if not columns and "answer" in present:  # a bare answer need not be in the form that a reward asks for
        _show_scores(job, policy, "answer", are_worked=False)


def _show_scores(job: Job, policy: Weightless, column: str, are_worked: bool) -> None:
    result = solution_scores.score(job, policy, column)
    if result is None:
        return
    total = len(result.rows)
    _say(f"\nThe rewards, given the {column!r} of {_count(total, 'row')} as the completion:")
    if result.scores:
        rows = [(name, *_spread(scores)) for name, scores in result.scores.items()]
        print_table(("reward", "least", "mean", "most", "unscorable"), rows)
    for name, reason in result.failures.items():
        _say(f"{name!r} gave no scores: {reason}")
    decider, threshold = job.deciding_reward, job.extras.correct_threshold
    if decider not in result.scores:
        return
    scores = dict(zip(result.rows, result.scores[decider], strict=True))
    unscorable = [row for row, score in scores.items() if math.isnan(score)]
    wrong = [row for row, score in scores.items() if score < float(np.float32(threshold))]  # as scores are rounded
    _say(f"{decider!r} finds {total - len(wrong) - len(unscorable)} of the {total} correct.")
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


def _spread(scores: list[float]) -> tuple[str, ...]:
    known = [score for score in scores if not math.isnan(score)]
    figures = [f"{figure(known):.3g}" if known else "" for figure in (min, statistics.mean, max)]
    return *figures, str(len(scores) - len(known))
