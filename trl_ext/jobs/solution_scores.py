"""How a recipe's rewards score the dataset's own solutions, which they ought to find correct."""

import asyncio
import copy
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from trl_ext.api.episodes import decode_solution_turns
from trl_ext.api.types import Group
from trl_ext.backend.reward_funcs_reward_calls import wrap_reward_func
from trl_ext.backend.tokenization_thoughts import ReasoningRestorer
from trl_ext.backend.tokenization_weightless import TokenizerOnlyTrainer
from trl_ext.errors import UsageError
from trl_ext.jobs.job import Job
from trl_ext.pipeline.prompt_sampler import Schedule
from trl_ext.preflight import lengths_survey as survey
from trl_ext.preflight.lengths import LengthChecker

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
    sizes = survey.row_byte_sizes(dataset, column)
    rows = survey.sample_first_rows(dataset).rows if sizes is None else survey.sample_nonempty_rows(dataset, sizes)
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
