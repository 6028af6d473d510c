"""The services that need the model or the reward functions: sampling, scoring, log-probs and tokenising.

The pipeline calls them directly, and plugins call them through their `run` argument.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np

from trl_ext.api.episodes import EpisodeStart, Ids
from trl_ext.api.plugin import Divergence
from trl_ext.api.types import Group, LogProbs, Prompt, Request, Rollout
from trl_ext.backend.facade import Backend
from trl_ext.backend.tokenization import CompletionEncoder, decode_ids
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.auxiliary import AuxiliaryModels
from trl_ext.models.distillation import TeacherRunner
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.log_probs import LogProbStore, policy_token_mask
from trl_ext.pipeline.compatibility import ModelTable
from trl_ext.rollouts.generator import RolloutGenerator, TokenCounts
from trl_ext.rollouts.partial import PartialDraw
from trl_ext.rollouts.scorer import RewardAggregator, RolloutScorer
from trl_ext.utils.packed import get_packed_field
from trl_ext.utils.text import escape_control_tokens

T = TypeVar("T")
_GroupRequest = tuple[Group, Sequence[EpisodeStart]]
"""A group, and how each of the rollouts to generate for its prompt begins."""


class Services:
    """Implements the protocol `api.host.Services`.

    Every rank must call a service that samples, scores or runs a model, with the same arguments. The service spreads
    the work over the ranks, and returns the whole result on each of them.

    Args:
        rollouts_per_call: The most rollouts that a rank handles at once. By default, its shard of a generation batch.
    """

    def __init__(
        self,
        backend: Backend,
        forward: ForwardRunner,
        aggregator: RewardAggregator,
        rollouts_per_call: int | None = None,
    ) -> None:
        self._backend, self._forward, self.device = backend, forward, backend.device
        self.model_source: str = backend.policy.model.config.name_or_path
        self.reward_weights: Mapping[str, float] = aggregator.weights
        self.correctness_reward, self.correct_threshold = aggregator.correctness_reward, aggregator.threshold
        generation = backend.generation
        rollouts_per_call = rollouts_per_call or backend.args.generation_batch_size // backend.ranks.count
        self.token_counts = TokenCounts()
        self.writer = CompletionEncoder(generation.processor, generation.stop_ids, generation.template_kwargs)
        self._scorer = RolloutScorer(backend, aggregator, rollouts_per_call)
        self.generator = RolloutGenerator(
            backend, self._scorer, self.writer, forward.images, self.token_counts, rollouts_per_call
        )
        self._group_generator = GroupGenerator(backend, self.generator, self._scorer, rollouts_per_call)
        self.auxiliary_models = AuxiliaryModels(backend, forward, ModelTable({}, backend.args))
        """Empty at first. `Session` replaces it with the models that the plugins need."""
        self.start_batch(0)

    def start_batch(self, batch_number: int) -> None:
        """Drop the previous batch's cached log-probs. The number seeds the group sampler, and sets the rollout ids."""
        self.log_probs = LogProbStore(self._backend, self._forward, batch_number)
        self.generator.start_batch(batch_number, self.log_probs)

    # Creating and scoring rollouts

    def request_groups(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None) -> Sequence[Any]:
        """Have the vLLM server start on the groups, and return the `in_flight` argument of `generate_groups`."""
        return self.generator.request_groups(prompts, requests)

    def generate_groups(
        self,
        prompts: Sequence[Group],
        requests: Sequence[Sequence[Request]] | None,
        in_flight: Sequence[Any] | None = None,
    ) -> list[Group]:
        """Sample and score the policy's group for each prompt, as part of the batch."""
        return self.generator.generate_groups(prompts, requests, in_flight)

    def generate_groups_until(self, groups: Sequence[Group], count: int) -> tuple[list[Group], list[Group]]:
        """Go on sampling the groups until `count` are complete. Return those, scored, and the others."""
        return PartialDraw(self._backend, self.generator, self.log_probs, self.token_counts).sample(groups, count)

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        """Sample one unscored, single-turn rollout for each request."""
        return self.generator.generate(requests)

    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]:
        """Sample and score more rollouts for each group's prompt: whole episodes, if the run has episodes."""
        return self._group_generator.sample(groups, starts)

    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int], max_tokens: int | None
    ) -> Rollout:
        return self.generator.rollout_from_text(prompt, text, finished, prefix, max_tokens)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        return self._scorer.score(groups)

    # Running the policy and the auxiliary models

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        """Return the policy's log-probs and entropy on each rollout."""
        return self.log_probs.get(rollouts, temperature)

    def logprobs_without_entropy(self, rollouts: Sequence[Rollout]) -> list[LogProbs]:
        """Like `logprobs`, but skip the forward pass where vLLM's log-probs will do. Those results have no entropy."""
        can_use_reported = self._backend.generation.reports_policy_logps
        reported = [
            self.generator.trl_report(rollout).logps
            if can_use_reported and get_packed_field(rollout, "behaviour_logps") is None  # or an earlier policy's
            else None
            for rollout in rollouts
        ]
        return self.log_probs.get_or_use_reported(rollouts, reported)

    def auxiliary_logprobs(self, key: str, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        """Return an auxiliary model's log-probs on each rollout, with 0 on tool results, and no entropy."""
        inputs = [RolloutInput.from_rollout(rollout) for rollout in rollouts]
        pairs = zip(self.auxiliary_models.compute_logps(key, inputs, temperature), rollouts, strict=True)
        return [LogProbs(cast(Any, np.where(policy_token_mask(rollout), logps, 0)), ()) for logps, rollout in pairs]

    def divergences(self, key: str, rollouts: Sequence[Rollout], kind: Divergence) -> list[tuple[float, ...]]:
        """Return the divergence between the policy and an auxiliary model at each token, with 0 on tool results."""
        inputs = [RolloutInput.from_rollout(rollout) for rollout in rollouts]
        positions = [np.flatnonzero(policy_token_mask(rollout)) for rollout in rollouts]
        runner = TeacherRunner(self._backend, self._forward, self.auxiliary_models)
        return [tuple(values.tolist()) for values in runner.compute_divergences(key, inputs, positions, kind)]

    def snapshot(self, key: str) -> None:
        """Copy the policy's current weights into a snapshot."""
        self.auxiliary_models.copies.snapshot(key)

    # Text and tokens

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._backend.generation.tokenize(prompt)

    def solution_turns(self, prompt: Prompt, solution: str) -> tuple[Ids, ...]:
        """Return the token ids of each of the policy's turns in a reference solution."""
        return self.writer.encode_turns(prompt, self.tokenize(prompt), solution)

    def vocabulary(self) -> Mapping[str, int]:
        return dict(self._backend.generation.tokenizer.get_vocab())

    def decode(self, ids: Sequence[int]) -> str:
        return decode_ids(self._backend.generation.tokenizer, list(ids))

    def quote(self, text: str) -> str:
        """Return the text with the tokenizer's control tokens escaped, so that it can go inside a prompt."""
        return escape_control_tokens(text, self._backend.generation.tokenizer)

    # Keeping the ranks in step

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` on the first rank, and give every rank its result or its error. Every rank must call this."""
        with self.propagate_errors():
            result = function() if self._backend.ranks.index == 0 else None
        return cast(T, self._backend.ranks.broadcast(result))

    def sync_errors(self) -> None:
        self._backend.ranks.sync_errors()

    def propagate_errors(self) -> AbstractContextManager[None]:
        return self._backend.ranks.propagate_errors()


class GroupGenerator:
    """Samples and scores the groups that plugins and evaluations ask for, outside the batch's own groups.

    Args:
        rollouts_per_call: About the most episodes that a rank rolls out at once.
    """

    def __init__(
        self, backend: Backend, generator: RolloutGenerator, scorer: RolloutScorer, rollouts_per_call: int
    ) -> None:
        self._backend, self._generator, self._scorer = backend, generator, scorer
        self._rollouts_per_call = rollouts_per_call

    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]:
        """Return, for each group, one scored rollout from each of its `starts`. Every rank must call this."""
        if not groups:
            return []
        generator, requests = self._generator, list(zip(groups, starts, strict=True))
        generator.images.index_dataset_images(groups)
        if generator.generates_episodes is None:
            generator.probe_rollout_func(groups[0])
        scored = self._sample_episodes(requests) if generator.generates_episodes else self._sample_single_turn(requests)
        return [list(group.rollouts) for group in scored]

    def _sample_single_turn(self, group_requests: Sequence[_GroupRequest]) -> list[Group]:
        requests = []
        for group, starts in group_requests:
            group_prompt = group.prompt
            requests += [Request(group_prompt if start.prompt is None else start.prompt) for start in starts]
        rollouts = iter(self._generator.generate(requests))
        return self._scorer.score([group.sibling([next(rollouts) for _ in starts]) for group, starts in group_requests])

    def _sample_episodes(self, requests: Sequence[_GroupRequest]) -> list[Group]:
        """Roll out and score whole episodes.

        A reward function may compare the rollouts of a group, so each group runs on one rank and in one call.
        """
        episodes = self._backend.ranks.map_groups(
            self._roll_out_shard, requests, lambda request: len(request[1]), self._rollouts_per_call
        )
        groups = []
        for (group, starts), rollouts in zip(requests, episodes, strict=True):
            registered = []
            for rollout, start in zip(rollouts, starts, strict=True):
                sampled_tokens = max(rollout.length - sum(map(len, start.turns)), 0)  # less the turns that were given
                registered.append(self._generator.register_rollout(rollout, sampled_tokens))
            groups.append(group.sibling(registered))
        self._generator.evict_oldest_records()
        return self._scorer.equalize_tied_rewards(groups)

    def _roll_out_shard(self, requests: list[_GroupRequest]) -> list[list[Rollout]]:
        """Return the scored episodes of each of this rank's groups."""
        rows = [copy.deepcopy(dict(group.row)) for group, starts in requests for _ in starts]
        all_starts = [start for _, starts in requests for start in starts]
        output = self._backend.generation.roll_out_episodes(rows, all_starts, self._generator.sampler)
        pairs = zip(self._generator.to_rollouts(output), self._backend.ranks.shard(output.scores), strict=True)
        scored = iter([self._scorer.aggregator.apply(rollout, scores) for rollout, scores in pairs])
        return [[next(scored) for _ in starts] for _, starts in requests]
