"""Estimates the context length that each plugin needs, by a dry run on a synthetic worst-case batch.

Each plugin runs alone, on the longest prompt, with completions of full length that are nearly all wrong. No model,
reward or critic is called. The estimate misses a request that depends on what the policy wrote, or on another plugin's
rollouts.
"""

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
"""The fewest groups that a plugin is given, since it may choose among rollouts at random."""


@dataclass(frozen=True)
class ContextNeed:
    """The length of a plugin's longest requests, in tokens."""

    prompt: int
    """The tokens before sampling starts: the prompt and any prefix."""
    total: int
    """The tokens of the prompt and the whole completion."""


def estimate_context_needs(job: Job, policy: TokenizerOnlyTrainer) -> dict[str, ContextNeed | None]:
    """Return the context needed by each plugin that requests completions. None means that its dry run failed."""
    requesting_plugins = {*job.pipeline.plugins_with("shape_requests"), *job.pipeline.plugins_with("edit_groups")}
    needs: dict[str, ContextNeed | None] = {}
    for name, plugin in resolve_plugins(job.extras.plugins).items():
        if name not in requesting_plugins:
            continue
        rows = _longest_rows(job.train_set, job.pipeline.registry.needs[name].columns, policy)
        group_count = max(len(rows), _MIN_GROUPS)
        dataset = datasets.Dataset.from_list(rows * max(group_count, job.pipeline.batch_prompts))
        services = _WorstCaseServices(job, policy)
        try:
            pipeline = Pipeline(
                {name: _with_offline_critics(plugin, services)}, job.args, dataset, on_warning=lambda _: None
            )
            pipeline.services = services
            pipeline.clock.start_batch(0, 0.0)
            pipeline.edit_groups(pipeline.generate_groups(range(group_count)))
        except (PluginError, UsageError):
            needs[name] = None
            continue
        if services.request_lengths:
            needs[name] = ContextNeed(
                max(need.prompt for need in services.request_lengths),
                max(need.total for need in services.request_lengths),
            )
    return needs


def _longest_rows(dataset: Any, columns: Sequence[str], policy: TokenizerOnlyTrainer) -> list[Mapping[str, Any]]:
    """Return the row whose prompt has the most tokens, and for each of `columns` the row with the most text."""
    sizes = row_byte_sizes(dataset, "prompt")
    rows = (sample_first_rows(dataset) if sizes is None else sample_rows_larger_than(dataset, sizes, 0)).rows
    checker = LengthChecker.from_policy(policy)
    longest = [rows[max(rows, key=lambda number: len(checker.prompt_ids(rows[number], number)))]]
    for column in columns:
        sizes = row_byte_sizes(dataset, column)
        if sizes is None:
            longest.append(max(rows.values(), key=lambda row: len(str(row[column]))))
        else:
            longest.append(dataset[int(sizes.argmax())])
    return longest


def _with_offline_critics(plugin: Plugin, services: "_WorstCaseServices") -> Plugin:
    """Return a copy of the plugin in which a fixed text of full length replaces each external model's critique."""
    replacements = {}
    for option, value in plugin:
        if isinstance(value, Critic) and not isinstance(value, TemplateCritic | PolicyCritic):
            length = getattr(value, "max_tokens", None) or CRITIQUE_TOKENS
            replacements[option] = TemplateCritic(template=services.decode(services.filler_tokens(length)))
    return plugin.model_copy(update=replacements)


class _WorstCaseServices:
    """Fake `Services` that record the length of each request, and complete it with as many tokens as it allows.

    In a generated group, the first rollout is correct and all the others are wrong.
    """

    device = torch.device("cpu")
    model_source = ""

    def __init__(self, job: Job, policy: TokenizerOnlyTrainer) -> None:
        self._policy, self._args = policy, job.args
        self.reward_weights: Mapping[str, float] = job.reward_weights
        self.correctness_reward, self.correct_threshold = job.correctness_reward, job.extras.correct_threshold
        self.request_lengths: list[ContextNeed] = []

    def filler_tokens(self, length: int) -> list[int]:
        """Return `length` tokens whose text has the same length when it is tokenised again."""
        return [self._policy.tokenizer.encode("x x", add_special_tokens=False)[-1]] * length

    def generate_groups(
        self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None, in_flight: object = None
    ) -> list[Group]:
        groups = []
        for i, group in enumerate(prompts):
            if requests:
                rollouts = self.generate(requests[i])
            else:
                rollouts = [self._complete_request(Request(group.prompt))] * self._args.num_generations
            groups.append(
                group.with_rollouts([self._with_score(rollout, correct=j == 0) for j, rollout in enumerate(rollouts)])
            )
        return groups

    def generate_groups_until(self, groups: Sequence[Group], count: int) -> tuple[list[Group], list[Group]]:
        return self.generate_groups(groups[:count], None), list(groups[count:])

    def request_groups(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None) -> Sequence[Any]:
        return ()

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        rollouts = [self._complete_request(request) for request in requests]
        for request, rollout in zip(requests, rollouts, strict=True):
            start = len(rollout.prompt_ids)
            self.request_lengths.append(ContextNeed(start + len(request.prefix), start + len(rollout.completion_ids)))
        return rollouts

    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]:
        sampled = []
        for group, group_starts in zip(groups, starts, strict=True):
            rollouts = self.generate([Request(start.prompt or group.prompt) for start in group_starts])
            sampled.append([self._with_score(rollout, correct=False) for rollout in rollouts])
        return sampled

    def solution_turns(self, prompt: Prompt, solution: str) -> tuple[Ids, ...]:
        return self._policy.encoder.encode_turns(prompt, self.tokenize(prompt), solution)

    def _complete_request(self, request: Request) -> Rollout:
        """Return a rollout that uses the request's whole budget of tokens."""
        budget = request.max_tokens or max(self._args.max_completion_length - len(request.prefix), 0)
        finished = request.max_tokens is not None  # a plugin would discard a critique or an explanation that was cut
        return self._make_rollout(request.prompt, [*request.prefix, *self.filler_tokens(budget)], finished)

    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int], max_tokens: int | None = None
    ) -> Rollout:
        ids = self._policy.encoder.encode(prompt, self.tokenize(prompt), text, finished, prefix)
        limit = max_tokens or self._args.max_completion_length
        return self._make_rollout(prompt, [*prefix, *ids[:limit]], finished and len(ids) <= limit)

    def _make_rollout(self, prompt: Prompt, ids: list[int], finished: bool) -> Rollout:
        return Rollout(tuple(self.tokenize(prompt)), tuple(ids), self.decode(ids), finished=finished)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        return [
            group.with_rollouts(
                [rollout if rollout.rewards else self._with_score(rollout, correct=False) for rollout in group.rollouts]
            )
            for group in groups
        ]

    def _with_score(self, rollout: Rollout, correct: bool) -> Rollout:
        rewards = dict.fromkeys(self.reward_weights, float(correct))
        return rollout.replace(rewards=rewards, reward=float(correct), correct=correct)

    def tokenize(self, prompt: Prompt) -> list[int]:
        return list(self._policy.tokenize(prompt))

    def vocabulary(self) -> Mapping[str, int]:
        return dict(self._policy.tokenizer.get_vocab())

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._policy.tokenizer.decode(list(ids), skip_special_tokens=True))

    def quote(self, text: str) -> str:
        return escape_control_tokens(text, self._policy.tokenizer)

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        lengths = [len(rollout.completion_ids) for rollout in rollouts]
        return [LogProbs((-1.0,) * length, (1.0,) * length) for length in lengths]

    def auxiliary_logprobs(self, key: str, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        return self.logprobs(rollouts, temperature)

    def divergences(self, key: str, rollouts: Sequence[Rollout], kind: Divergence) -> list[tuple[float, ...]]:
        return [(1.0,) * len(rollout.completion_ids) for rollout in rollouts]

    def snapshot(self, key: str) -> None:
        """Do nothing, since there is no model to copy."""

    def once(self, function: Callable[[], T]) -> T:
        raise UsageError("a dry run makes no external calls")

    def sync_errors(self) -> None:
        """Do nothing, since the dry run has one rank."""

    def propagate_errors(self) -> AbstractContextManager[None]:
        return nullcontext()
