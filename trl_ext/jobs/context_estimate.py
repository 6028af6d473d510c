"""Finds how long a context each plugin needs, by having it edit a made-up batch of the worst kind. No model runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import datasets
import torch

from trl_ext.api.episodes import EpisodeStart, Ids
from trl_ext.api.plugin import Divergence, Plugin
from trl_ext.api.types import Group, LogProbs, Prompt, Request, Rollout
from trl_ext.backend.tokenization import TokenizerOnlyTrainer
from trl_ext.critics import Critic, PolicyCritic, TemplateCritic
from trl_ext.critics.base import CRITIQUE_TOKENS
from trl_ext.errors import PluginError, UsageError
from trl_ext.jobs.job import Job
from trl_ext.pipeline.hooks import resolve_plugins
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.preflight.lengths import LengthChecker, row_byte_sizes, sample_first_rows, sample_rows_larger_than
from trl_ext.utils.text import escape_control_tokens

T = TypeVar("T")
_MIN_GROUPS = 4
"""The fewest that a plugin is shown, since it may choose among rows at random."""


@dataclass(frozen=True)
class ContextNeed:
    """The most that a plugin's requests take, in tokens."""

    prompt: int
    """Before the first token is sampled."""
    total: int


def estimate_context_needs(job: Job, policy: TokenizerOnlyTrainer) -> dict[str, ContextNeed | None]:
    """For each plugin that asks for completions of its own. None for one that cannot work on made-up rows."""
    owners = {*job.pipeline.plugins_with("shape_requests"), *job.pipeline.plugins_with("edit_groups")}
    needs: dict[str, ContextNeed | None] = {}
    for name, plugin in resolve_plugins(job.extras.plugins).items():
        if name not in owners:
            continue
        rows = _longest_rows(job.train_set, job.pipeline.registry.needs[name].columns, policy)
        shown = max(len(rows), _MIN_GROUPS)
        dataset = datasets.Dataset.from_list(rows * max(shown, job.pipeline.batch_prompts))
        services = _WorstCaseServices(job, policy)
        try:
            pipeline = Pipeline(
                {name: _with_offline_critics(plugin, services)}, job.args, dataset, on_warning=lambda _: None
            )
            pipeline.services = services
            pipeline.clock.start_batch(0, 0.0)
            pipeline.edit_groups(pipeline.generate_groups(range(shown)))
        except (PluginError, UsageError):
            needs[name] = None
            continue
        if services.asked:
            needs[name] = ContextNeed(
                max(need.prompt for need in services.asked), max(need.total for need in services.asked)
            )
    return needs


def _longest_rows(dataset: Any, columns: Sequence[str], policy: TokenizerOnlyTrainer) -> list[Mapping[str, Any]]:
    """The row with the most tokens in its prompt, and for each of these columns the row with the most text."""
    sizes = row_byte_sizes(dataset, "prompt")
    rows = (sample_first_rows(dataset) if sizes is None else sample_rows_larger_than(dataset, sizes, 0)).rows
    longest = [
        rows[max(rows, key=lambda number: len(LengthChecker.from_policy(policy).prompt_ids(rows[number], number)))]
    ]
    for column in columns:
        sizes = row_byte_sizes(dataset, column)
        if sizes is None:
            longest.append(max(rows.values(), key=lambda row: len(str(row[column]))))
        else:
            longest.append(dataset[int(sizes.argmax())])
    return longest


def _with_offline_critics(plugin: Plugin, services: "_WorstCaseServices") -> Plugin:
    """The plugin, with a text of full length in the place of each critic that would call a server or a model."""
    stand_ins = {}
    for option, value in plugin:
        if isinstance(value, Critic) and not isinstance(value, TemplateCritic | PolicyCritic):
            length = getattr(value, "max_tokens", None) or CRITIQUE_TOKENS
            stand_ins[option] = TemplateCritic(template=services.decode(services.filler(length)))
    return plugin.model_copy(update=stand_ins)


class _WorstCaseServices:
    """Services under which every completion is as long as it may be, and all but one of a drawn group are wrong."""

    device = torch.device("cpu")
    model_source = ""

    def __init__(self, job: Job, policy: TokenizerOnlyTrainer) -> None:
        self._policy, self._args = policy, job.args
        self.reward_weights: Mapping[str, float] = job.reward_weights
        self.correctness_reward, self.correct_threshold = job.correctness_reward, job.extras.correct_threshold
        self.asked: list[ContextNeed] = []

    def filler(self, length: int) -> list[int]:
        """Tokens that stay as many when their text is tokenised again."""
        return [self._policy.tokenizer.encode("x x", add_special_tokens=False)[-1]] * length

    def generate_groups(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None) -> list[Group]:
        groups = []
        for i, group in enumerate(prompts):
            if requests:
                rows = self.generate(requests[i])
            else:
                rows = [self._completed(Request(group.prompt))] * self._args.num_generations
            groups.append(group.with_rollouts([self._scored(row, correct=j == 0) for j, row in enumerate(rows)]))
        return groups

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        rollouts = [self._completed(request) for request in requests]
        for request, row in zip(requests, rollouts, strict=True):
            start = len(row.prompt_ids)
            self.asked.append(ContextNeed(start + len(request.prefix), start + len(row.completion_ids)))
        return rollouts

    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]:
        sampled = []
        for group, of_group in zip(groups, starts, strict=True):
            rows = self.generate([Request(start.prompt or group.prompt) for start in of_group])
            sampled.append([self._scored(row, correct=False) for row in rows])
        return sampled

    def solution_turns(self, prompt: Prompt, solution: str) -> tuple[Ids, ...]:
        return self._policy.encoder.encode_turns(prompt, self.tokenize(prompt), solution)

    def _completed(self, request: Request) -> Rollout:
        budget = request.max_tokens or max(self._args.max_completion_length - len(request.prefix), 0)
        finished = request.max_tokens is not None  # a plugin would discard a critique or an explanation that was cut
        return self._rollout(request.prompt, [*request.prefix, *self.filler(budget)], finished)

    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int], max_tokens: int | None = None
    ) -> Rollout:
        ids = self._policy.encoder.encode(prompt, self.tokenize(prompt), text, finished, prefix)
        limit = max_tokens or self._args.max_completion_length
        return self._rollout(prompt, [*prefix, *ids[:limit]], finished and len(ids) <= limit)

    def _rollout(self, prompt: Prompt, ids: list[int], finished: bool) -> Rollout:
        return Rollout(tuple(self.tokenize(prompt)), tuple(ids), self.decode(ids), finished=finished)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        return [
            group.with_rollouts([row if row.rewards else self._scored(row, correct=False) for row in group.rollouts])
            for group in groups
        ]

    def _scored(self, row: Rollout, correct: bool) -> Rollout:
        rewards = dict.fromkeys(self.reward_weights, float(correct))
        return row.replace(rewards=rewards, reward=float(correct), correct=correct)

    def tokenize(self, prompt: Prompt) -> list[int]:
        return list(self._policy.tokenize(prompt))

    def vocabulary(self) -> Mapping[str, int]:
        return dict(self._policy.tokenizer.get_vocab())

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._policy.tokenizer.decode(list(ids), skip_special_tokens=True))

    def quote(self, text: str) -> str:
        return escape_control_tokens(text, self._policy.tokenizer)

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        lengths = [len(row.completion_ids) for row in rollouts]
        return [LogProbs((-1.0,) * length, (1.0,) * length) for length in lengths]

    def auxiliary_logprobs(self, key: str, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        return self.logprobs(rollouts, temperature)

    def divergences(self, key: str, rollouts: Sequence[Rollout], kind: Divergence) -> list[tuple[float, ...]]:
        return [(1.0,) * len(row.completion_ids) for row in rollouts]

    def snapshot(self, key: str) -> None:
        """There is no model to copy."""

    def once(self, function: Callable[[], T]) -> T:
        raise UsageError("a check makes no call to the outside world")

    def sync_errors(self) -> None:
        """A check has one rank."""

    def propagate_errors(self) -> AbstractContextManager[None]:
        return nullcontext()
