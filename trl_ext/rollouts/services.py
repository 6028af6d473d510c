"""Samples and scores the groups that plugins and evaluations ask for: as whole episodes, if the run plays those.

The services that the engine and the plugins call. Each shares its work out over the ranks.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np

from trl_ext.api.episodes import EpisodeStart, Ids
from trl_ext.api.plugin import Divergence
from trl_ext.api.types import Group, LogProbs, Prompt, Request, Rollout
from trl_ext.backend.records import Backend
from trl_ext.backend.tokenization import CompletionEncoder, decode_ids
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.auxiliary import AuxiliaryModels
from trl_ext.models.distillation import TeacherRunner
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.log_probs import LogProbStore, policy_token_mask
from trl_ext.pipeline.compatibility import ModelTable
from trl_ext.rollouts.generator import RolloutGenerator, TokenCounts
from trl_ext.rollouts.scorer import RewardAggregator, RolloutScorer
from trl_ext.utils.text import escape_control_tokens

_Order = tuple[Group, Sequence[EpisodeStart]]


class GroupGenerator:
    """`rows_at_once` is about the most episodes that a rank plays side by side."""

    def __init__(self, backend: Backend, drawing: RolloutGenerator, scoring: RolloutScorer, rows_at_once: int) -> None:
        self._backend, self._drawing, self._scoring, self._rows_at_once = backend, drawing, scoring, rows_at_once

    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]:
        """For each group, a scored rollout from each of its starts."""
        if not groups:
            return []
        orders = list(zip(groups, starts, strict=True))
        self._drawing.images.index_dataset_images(groups)
        if self._drawing.generates_episodes is None:
            self._drawing.probe_rollout_func(groups[0])
        scored = self._play(orders) if self._drawing.generates_episodes else self._answer(orders)
        return [list(group.rollouts) for group in scored]

    def _answer(self, orders: Sequence[_Order]) -> list[Group]:
        """In one turn each."""
        requests = []
        for group, starts in orders:
            own_prompt = group.prompt
            requests += [Request(own_prompt if start.prompt is None else start.prompt) for start in starts]
        rows = iter(self._drawing.generate(requests))
        return self._scoring.score([group.sibling([next(rows) for _ in starts]) for group, starts in orders])

    def _play(self, orders: Sequence[_Order]) -> list[Group]:
        """A reward may compare a group's rows, so they share a rank and a call."""
        ranks = self._backend.ranks
        played = ranks.map_groups(self._play_share, orders, lambda order: len(order[1]), self._rows_at_once)
        groups = []
        for (group, starts), rows in zip(orders, played, strict=True):
            adopted = []
            for row, start in zip(rows, starts, strict=True):
                sampled = max(row.length - sum(map(len, start.turns)), 0)
                adopted.append(self._drawing.register_rollout(row, sampled))
            groups.append(group.sibling(adopted))
        self._drawing.evict_oldest_records()
        return self._scoring.equalize_tied_rewards(groups)

    def _play_share(self, orders: list[_Order]) -> list[list[Rollout]]:
        rows = [copy.deepcopy(dict(group.row)) for group, starts in orders for _ in starts]
        all_starts = [start for _, starts in orders for start in starts]
        drawn = self._backend.generation.roll_out_episodes(rows, all_starts, self._drawing.sampler)
        pairs = zip(self._drawing.to_rollouts(drawn), self._backend.ranks.shard(drawn.scores), strict=True)
        scored = iter([self._scoring.aggregator.apply(rollout, scores) for rollout, scores in pairs])
        return [[next(scored) for _ in starts] for _, starts in orders]


T = TypeVar("T")


class Services:
    """The model's side of `host.Services`. By default a rank handles as many rows at once as it draws for a batch."""

    def __init__(
        self, backend: Backend, forward: ForwardRunner, scorer: RewardAggregator, rows_at_once: int | None = None
    ) -> None:
        self._backend, self._forward, self.device = backend, forward, backend.device
        self.model_source: str = backend.policy.model.config.name_or_path
        self.reward_weights: Mapping[str, float] = scorer.weights
        self.correctness_reward, self.correct_threshold = scorer.correctness_reward, scorer.threshold
        generation = backend.generation
        rows_at_once = rows_at_once or backend.args.generation_batch_size // backend.ranks.count
        self.token_counts = TokenCounts()
        self.writer = CompletionEncoder(generation.processor, generation.stop_ids, generation.template_kwargs)
        self._scoring = RolloutScorer(backend, scorer, rows_at_once)
        self.generator = RolloutGenerator(
            backend, self._scoring, self.writer, forward.images, self.token_counts, rows_at_once
        )
        self._playing = GroupGenerator(backend, self.generator, self._scoring, rows_at_once)
        self.auxiliary_models = AuxiliaryModels(backend, forward, ModelTable({}, backend.args))
        """The session puts the plugins' here."""
        self.start_batch(0)

    def start_batch(self, batch: int) -> None:
        """Forget all that was known of the previous policy. `batch` keys the sampler's draws and the rows' ids."""
        self.log_probs = LogProbStore(self._backend, self._forward, batch)
        self.generator.start_batch(batch, self.log_probs)

    def generate_groups(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None) -> list[Group]:
        return self.generator.generate_groups(prompts, requests)

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        return self.generator.generate(requests)

    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]:
        return self._playing.sample(groups, starts)

    def solution_turns(self, prompt: Prompt, solution: str) -> tuple[Ids, ...]:
        return self.writer.encode_turns(prompt, self.tokenize(prompt), solution)

    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int], max_tokens: int | None
    ) -> Rollout:
        return self.generator.rollout_from_text(prompt, text, finished, prefix, max_tokens)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        return self._scoring.score(groups)

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        return self.log_probs.get(rollouts, temperature)

    def auxiliary_logprobs(self, key: str, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        results = self.auxiliary_models.compute_logps(
            key, [RolloutInput.from_rollout(rollout) for rollout in rollouts], temperature
        )
        pairs = zip(results, rollouts, strict=True)
        return [LogProbs(cast(Any, np.where(policy_token_mask(rollout), logps, 0)), ()) for logps, rollout in pairs]

    def divergences(self, key: str, rollouts: Sequence[Rollout], kind: Divergence) -> list[tuple[float, ...]]:
        rows, tokens = (
            [RolloutInput.from_rollout(row) for row in rollouts],
            [np.flatnonzero(policy_token_mask(row)) for row in rollouts],
        )
        results = TeacherRunner(self._backend, self._forward, self.auxiliary_models).compute_divergences(
            key, rows, tokens, kind
        )
        return [tuple(values.tolist()) for values in results]

    def snapshot(self, key: str) -> None:
        self.auxiliary_models.copies.snapshot(key)

    def logprobs_without_entropy(self, rollouts: Sequence[Rollout]) -> list[LogProbs]:
        """As `logprobs`, for a reader of no entropy. A row for which vLLM's log-probs will do has none."""
        is_faithful = self._backend.generation.reports_policy_logps
        reported = [self.generator.trl_report(row).logps if is_faithful else None for row in rollouts]
        return self.log_probs.get_or_use_reported(rollouts, reported)

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._backend.generation.tokenize(prompt)

    def vocabulary(self) -> Mapping[str, int]:
        return dict(self._backend.generation.tokenizer.get_vocab())

    def decode(self, ids: Sequence[int]) -> str:
        return decode_ids(self._backend.generation.tokenizer, list(ids))

    def quote(self, text: str) -> str:
        return escape_control_tokens(text, self._backend.generation.tokenizer)

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` on the first rank, and give every rank its result or its error."""
        with self.propagate_errors():
            result = function() if self._backend.ranks.index == 0 else None
        return cast(T, self._backend.ranks.broadcast(result))

    def sync_errors(self) -> None:
        self._backend.ranks.sync_errors()

    def propagate_errors(self) -> AbstractContextManager[None]:
        return self._backend.ranks.propagate_errors()
