"""Creates rollouts: the policy's groups for a batch, completions that plugins request, and rollouts built from text.

The backend does the sampling itself. This module spreads the work over the ranks, converts the output to `Rollout`s,
and counts the tokens.

vLLM refuses a whole call if one prompt in it fills the context. So a plugin's request with such a prompt is *skipped*:
it gets a placeholder completion, which is neither scored nor trained on.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trl_ext.api.episodes import Episode, ImageKey
from trl_ext.api.types import Group, Prompt, Request, Rollout, was_skipped
from trl_ext.backend.facade import Backend
from trl_ext.backend.records import Completions, GenerationOutput, Ids, Sampler, SamplingOptions
from trl_ext.backend.tokenization import CompletionEncoder, decode_ids
from trl_ext.backend.vllm import CallAhead
from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.candidates import pack_candidate_sets
from trl_ext.models.forward import ImageStore
from trl_ext.models.log_probs import CacheKey, LogProbStore, make_cache_key
from trl_ext.models.remote import VLLM_MINUS_INFINITY
from trl_ext.pipeline.batch import Truncation
from trl_ext.pipeline.prompt_sampler import prompts_per_batch
from trl_ext.rollouts.metrics import GenerationRecord, merge_generation_metrics
from trl_ext.rollouts.scorer import RolloutScorer
from trl_ext.utils.images import find_images, prompt_with_images
from trl_ext.utils.packed import PackedValues, intern_ids, pack_floats

_IDS_PER_BATCH = 2**32
"""Each batch numbers its rollouts in a range of this size, so that `Rollout.id` is unique within a run."""
_GroupRequests = Sequence[Sequence[Request]] | None


@dataclass
class TokenCounts:
    """Counts the tokens that the policy generated, and those that plugins put into batches without generating them."""

    generated: int = 0
    injected: int = 0

    def pop_counts(self) -> dict[str, int]:
        """Return the counts by their metrics' names, and reset them to 0."""
        counts = {"generated_tokens": self.generated, "injected_tokens": self.injected}
        self.generated = self.injected = 0
        return counts


class TrlReport(NamedTuple):
    """What TRL reported about a sampled rollout, beyond what a `Rollout` holds."""

    logps: PackedValues | None = None
    """The log-probs from vLLM or from a `rollout_func`, with NaN where one is unknown."""
    log_columns: Mapping[str, Any] = {}
    """What the reward functions passed to `log_extra` for the rollout."""
    truncation: Truncation = Truncation()
    """The candidate sets over which `logps` are normalised, if they are."""


class RolloutGenerator:
    """Creates the rollouts of one batch after another. Every rank must call the methods that sample.

    Args:
        rollouts_per_call: The most completions that a rank samples in one call for plugins' requests.
    """

    def __init__(
        self,
        backend: Backend,
        scorer: RolloutScorer,
        encoder: CompletionEncoder,
        images: ImageStore,
        token_counts: TokenCounts,
        rollouts_per_call: int,
    ) -> None:
        agent = backend.generation.agent
        depends_on_rollout_func = agent.rollout_func and not agent.always_episodes
        self.generates_episodes: bool | None = None if depends_on_rollout_func else agent.always_episodes
        """Whether the run's rollouts are multi-turn episodes. None until a `rollout_func` has shown what it returns."""
        self.needs_turns = False
        """Whether a plugin reads the rewards and states of single turns."""
        self.images = images
        self._backend, self._scorer, self._encoder = backend, scorer, encoder
        self._token_counts, self._rollouts_per_call = token_counts, rollouts_per_call
        self._unlogged_records: list[GenerationRecord] = []
        self._placeholder = (backend.generation.tokenizer.pad_token_id,) * 2
        """The completion of a skipped request. No sampled completion consists of padding."""

    def start_batch(self, batch_number: int, log_probs: LogProbStore) -> None:
        """Forget the previous batch's rollouts."""
        self._log_probs = log_probs
        self._trl_reports: dict[tuple[int | None, tuple[int, ...]], TrlReport] = {}
        """By each rollout's id and prompt ids."""
        self._group_cache_keys: set[CacheKey] = set()
        """The log-prob cache keys of the rollouts from `generate_groups`, whose cached log-probs must be kept."""
        self._generated_tokens: dict[int | None, int] = {}
        """By rollout id, how many of the tokens of a plugin's rollout were generated for this batch."""
        # Rollouts from text have a counter of their own, since `run.once` may create them on one rank alone.
        self._sampled_rollout_ids = itertools.count(batch_number * _IDS_PER_BATCH, 2)
        self._text_rollout_ids = itertools.count(batch_number * _IDS_PER_BATCH + 1, 2)

    @property
    def sampler(self) -> Sampler | None:
        """The group sampler, or None if that fast path is off."""
        return self._log_probs.sampler

    # The policy's groups

    def request_groups(self, prompts: Sequence[Group], requests: _GroupRequests) -> list[CallAhead]:
        """Have the vLLM server start on what `generate_groups` would ask of it, and return without waiting."""
        with self._backend.generation.send_ahead() as calls:
            for chunk in self._split_into_chunks(len(prompts)):
                rows, local_requests = self._take_shard(prompts[chunk], requests and requests[chunk])
                if local_requests:
                    self._complete_requests(local_requests)
                else:
                    self._backend.generation.sample_first_turn(list(map(prompt_with_images, rows)))
        return calls

    def generate_groups(
        self, prompts: Sequence[Group], requests: _GroupRequests, in_flight: Sequence[CallAhead] | None = None
    ) -> list[Group]:
        """Sample and score `num_generations` rollouts for each prompt, and return the groups on every rank.

        Args:
            prompts: Groups that have no rollouts yet.
            requests: For each prompt, one request for each rollout, if a plugin has a `shape_requests` hook.
            in_flight: What `request_groups` returned for these prompts. Unless it is None, the rollouts are trained on
                by a later policy than the one that samples them, and get `behaviour_logps`.
        """
        groups: list[Group] = []
        self.images.index_dataset_images(prompts)
        with self._backend.generation.take_replies(in_flight):
            for chunk in self._split_into_chunks(len(prompts)):
                groups += self._generate_chunk(prompts[chunk], requests and requests[chunk])
        prefix_tokens = sum(len(request.prefix) for group_requests in requests or () for request in group_requests)
        self._token_counts.generated += sum(r.length for group in groups for r in group.rollouts) - prefix_tokens
        self._token_counts.injected += prefix_tokens
        return groups if in_flight is None else self._add_behaviour_logps(groups)

    def score_sampled(self, groups: Sequence[Group]) -> list[Group]:
        """Return what `generate_groups` would, had it sampled the completions that these groups hold."""
        chunks = self._split_into_chunks(len(groups))
        return [group for chunk in chunks for group in self._generate_chunk(groups[chunk], None)]

    def _split_into_chunks(self, num_prompts: int) -> Iterator[slice]:
        """Yield slices of at most one generation batch of prompts, each of which takes one call to TRL."""
        size = prompts_per_batch(self._backend.args)
        return (slice(start, start + size) for start in range(0, num_prompts, size))

    def _list_local_rollouts(self, num_prompts: int) -> list[tuple[int, int]]:
        """Return the index of the prompt, and the index in its group, of each rollout that this rank samples."""
        indices, group_size = self._pad_prompt_indices(num_prompts), self._backend.args.num_generations
        return self._backend.ranks.shard([(i, j) for i in indices for j in range(group_size)])

    def _take_shard(
        self, prompts: Sequence[Group], requests: _GroupRequests
    ) -> tuple[list[dict[str, Any]], list[Request] | None]:
        """Return the dataset row and any request of each rollout that this rank samples."""
        local = self._list_local_rollouts(len(prompts))
        rows = [copy.deepcopy(dict(prompts[i].row)) for i, _ in local]
        return rows, [requests[i][j] for i, j in local] if requests else None

    def _generate_chunk(self, prompts: Sequence[Group], requests: _GroupRequests) -> list[Group]:
        """Generate one chunk's groups. If they have rollouts already, those completions are scored instead."""
        ranks, group_size = self._backend.ranks, self._backend.args.num_generations
        rows, local_requests = self._take_shard(prompts, requests)
        completions = self._complete_shaped_requests(local_requests, rows) if local_requests else None
        if prompts[0].rollouts:
            local = self._list_local_rollouts(len(prompts))
            completions = Completions([list(prompts[i].rollouts[j].completion_ids) for i, j in local], None)
        output = self._backend.generation.generate_and_score(rows, self.sampler, completions)
        self._scorer.rollout_fields |= output.rollout_fields

        local_rollouts = self.to_rollouts(output, local_requests)
        gathered = ranks.gather(list(zip(local_rollouts, _read_sampler_reports(output.completions), strict=True)))
        unscored = gathered[: len(prompts) * group_size]  # without the padding samples
        rollouts = [
            self._add_id_and_rewards(rollout, report, output, i) for i, (rollout, report) in enumerate(unscored)
        ]
        groups = [
            group.with_rollouts(rollouts[i * group_size : (i + 1) * group_size]) for i, group in enumerate(prompts)
        ]
        groups = self._scorer.equalize_tied_rewards(groups)

        metrics, num_skipped = dict(output.metrics), sum(was_skipped(rollout) for rollout, _ in unscored)
        if requests and self._backend.generation.vllm_max_length:
            metrics["completions/skipped_ratio"] = [num_skipped / len(unscored)]
        lengths = [rollout.length for rollout, _ in unscored]
        has_dummies = len(gathered) > len(unscored) or num_skipped > 0
        self._unlogged_records.append(GenerationRecord(metrics, groups, lengths, has_dummies))
        return groups

    def _pad_prompt_indices(self, count: int) -> list[int]:
        """Return the indices of `count` prompts, with some repeated so that all ranks get equally many rollouts.

        If a full batch gives each rank whole groups, the result does too.
        """
        args, num_ranks = self._backend.args, self._backend.ranks.count
        ranks_get_whole_groups = prompts_per_batch(args) % num_ranks == 0
        multiple = num_ranks if ranks_get_whole_groups else num_ranks // math.gcd(num_ranks, args.num_generations)
        return [i % count for i in range(count + -count % multiple)]

    def _complete_shaped_requests(self, requests: Sequence[Request], rows: Sequence[Mapping[str, Any]]) -> Completions:
        """Sample the completions of requests from `shape_requests`, for TRL to score as if it had sampled them.

        A log-prob of NaN tells TRL to apply no importance sampling correction. It is given to the tokens of a prefix,
        and to a completion that was sampled under another prompt or temperature than the usual one.
        """
        _, completion_ids, sampled = self._complete_requests(requests)
        if sampled.logps is None:
            return Completions(completion_ids, None)
        temperature = self._backend.args.temperature
        logps, candidates = [], []
        for i, (row, request, ids) in enumerate(zip(rows, requests, completion_ids, strict=True)):
            is_on_policy = request.prompt == prompt_with_images(row) and request.temperature in (None, temperature)
            num_unknown = len(request.prefix) if is_on_policy and not self._is_placeholder(ids) else len(ids)
            logps.append([*[math.nan] * num_unknown, *sampled.logps[i]][: len(ids)])
            if sampled.candidates is not None:
                candidates.append([*[()] * num_unknown, *sampled.candidates[i]][: len(ids)])
        return Completions(completion_ids, logps, candidates or None)

    def _add_behaviour_logps(self, groups: Sequence[Group]) -> list[Group]:
        """Make vLLM's log-probs the rollouts' `behaviour_logps`. TRL's correction then finds nothing left to correct.

        Like all log-probs that plugins see, these are over the whole vocabulary, so each candidate set's log-mass is
        added. That takes a forward pass, which also supplies any log-prob that vLLM did not report.
        """
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        reports = list(map(self.trl_report, rollouts))
        logps = {i: report.logps.array for i, report in enumerate(reports) if report.logps is not None}
        logps = {i: values for i, values in logps.items() if not np.isnan(values).all()}
        to_run = [i for i, values in logps.items() if reports[i].truncation.candidates or np.isnan(values).any()]
        results = self._log_probs.compute_with_log_mass(
            [RolloutInput.from_rollout(rollouts[i]) for i in to_run], [reports[i].truncation.candidates for i in to_run]
        )
        for i, (current, log_mass) in zip(to_run, results, strict=True):
            logps[i] = np.where(np.isnan(logps[i]), current.array, logps[i] + (log_mass.array if log_mass else 0))
            truncation = reports[i].truncation._replace(old_log_mass=log_mass)
            self._trl_reports[rollouts[i].id, rollouts[i].prompt_ids] = reports[i]._replace(truncation=truncation)
        lagged = (rollout.replace(behaviour_logps=logps.get(i)) for i, rollout in enumerate(rollouts))
        return [group.with_rollouts([next(lagged) for _ in group.rollouts]) for group in groups]

    def to_rollouts(self, output: GenerationOutput, requests: Sequence[Request] | None = None) -> list[Rollout]:
        """Convert this rank's generation output to rollouts that have no rewards yet. Every rank must call this."""
        self._inspect_rollout_func_output(output)
        rollouts = []
        for i, ids in enumerate(output.completions.ids):
            episode = None
            if output.episodes is not None:
                episode = dataclasses.replace(output.episodes[i], images=self.images.to_keys(output.tool_images[i]))
            images, meta = self.images.to_keys(output.prompt_images[i]), requests[i].meta if requests else {}
            rollout = self.make_rollout(output.prompt_ids[i], ids, images, episode, meta, output.texts[i])
            rollouts.append(self._mark_skipped(rollout) if requests and self._is_placeholder(ids) else rollout)
        self._log_probs.gather_records(rollouts)
        return rollouts

    def _add_id_and_rewards(self, rollout: Rollout, report: TrlReport, output: GenerationOutput, index: int) -> Rollout:
        """Give a sampled rollout its id and rewards, and keep its `TrlReport`. `index` counts over all ranks."""
        rollout = rollout.replace(id=next(self._sampled_rollout_ids))
        log_columns = {name: values[index] for name, values in output.log_columns.items()}
        self._trl_reports[rollout.id, rollout.prompt_ids] = report._replace(log_columns=log_columns)
        if self.sampler is not None:
            self._group_cache_keys.add(make_cache_key(rollout))
        was_skipped = bool(rollout.rewards)
        return rollout if was_skipped else self._scorer.aggregator.apply(rollout, output.scores[index])

    def trl_report(self, rollout: Rollout) -> TrlReport:
        """Return what TRL reported about the rollout. The report is empty if a plugin injected or rewrote it."""
        return self._trl_reports.get((rollout.id, rollout.prompt_ids), TrlReport()) if rollout.fresh else TrlReport()

    def log_generation_metrics(self) -> None:
        """Log TRL's reward and completion metrics once, for all the groups generated since the last call."""
        if not self._unlogged_records:
            return
        args, log = self._backend.args, self._backend.log
        std_is_per_group = args.scale_rewards != "batch" and args.multi_objective_aggregation == "sum_then_normalize"
        metrics, self._unlogged_records = merge_generation_metrics(self._unlogged_records, std_is_per_group), []
        log.set("num_tokens", metrics.pop("num_tokens"))  # a running total
        for name, value in metrics.items():
            log.add(name, value)

    # A user's `rollout_func`

    def probe_rollout_func(self, group: Group) -> None:
        """Generate for one prompt, only to find out whether the `rollout_func` returns episodes."""
        count = len(self._pad_prompt_indices(1)) * self._backend.args.num_generations // self._backend.ranks.count
        rows = [copy.deepcopy(dict(group.row)) for _ in range(count)]
        self._inspect_rollout_func_output(self._backend.generation.generate_and_score(rows, None, None))

    def _inspect_rollout_func_output(self, output: GenerationOutput) -> None:
        """Note whether the `rollout_func` returned episodes on any rank, and report malformed per-turn fields."""
        if not self._backend.generation.agent.rollout_func:
            return
        by_rank = self._backend.ranks.gather([(output.episodes is not None, output.turn_field_error)])
        self.generates_episodes = self.generates_episodes or any(has_episodes for has_episodes, _ in by_rank)
        problem = next((problem for _, problem in by_rank if problem), None)
        if problem and self.needs_turns:
            raise UsageError(problem)
        if problem:  # only a warning, since the field may be meant for a reward function alone
            message = f"{problem} Until then, only the reward functions get that field."
            self._backend.log.warn_once("malformed turn field", message)

    # Completions that plugins request

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        """Return one unscored rollout for each request, in order, on every rank.

        The rollout of a skipped request has None for each reward, so that it is never scored.
        """
        rollouts = []
        results = self._backend.ranks.map(self._generate_shard, requests, self._rollouts_per_call)
        for request, (rollout, sampled_tokens) in zip(requests, results, strict=True):
            prefix_tokens = 0 if was_skipped(rollout) else len(request.prefix)
            kept_tokens = len(rollout.completion_ids) - prefix_tokens
            rollouts.append(self.register_rollout(rollout, sampled_tokens, kept_tokens))
        self.evict_oldest_records()
        return rollouts

    def register_rollout(self, rollout: Rollout, sampled_tokens: int, kept_tokens: int | None = None) -> Rollout:
        """Give an id to a rollout that was generated for a plugin, and count its tokens.

        Args:
            sampled_tokens: How many tokens were generated for the rollout.
            kept_tokens: How many of those tokens the rollout holds, if it was cut. By default it holds all of them.
        """
        rollout = rollout.replace(id=next(self._sampled_rollout_ids))
        self._generated_tokens[rollout.id] = sampled_tokens if kept_tokens is None else kept_tokens
        self._token_counts.generated += sampled_tokens
        return rollout

    def evict_oldest_records(self) -> None:
        """Limit the memory that the recorded log-probs of plugins' rollouts take."""
        self._log_probs.evict_oldest(keep=self._group_cache_keys)

    def _generate_shard(self, requests: list[Request]) -> list[tuple[Rollout, int]]:
        """Return the rollout of each of this rank's requests, with the number of tokens that were sampled for it."""
        prompt_ids, completion_ids, sampled = self._complete_requests(requests)
        images = [self.images.to_keys(find_images(request.prompt)) for request in requests]
        results = []
        for i, request in enumerate(requests):
            rollout = self.make_rollout(prompt_ids[i], completion_ids[i], images[i], meta=request.meta)
            if self._is_placeholder(completion_ids[i]):
                results.append((self._mark_skipped(rollout), 0))
            else:
                results.append((rollout, len(sampled.ids[i])))
        self._log_probs.gather_records([rollout for rollout, _ in results])
        return results

    def _complete_requests(self, requests: Sequence[Request]) -> tuple[list[list[int]], list[list[int]], Completions]:
        """Sample one turn for each of this rank's requests.

        Returns:
            The prompts' ids, the completions' ids, and the sampler's raw output. A completion is the request's prefix
            and the sampled tokens, cut at the request's limit. That of a skipped request is the placeholder.
        """
        generation, ranks = self._backend.generation, self._backend.ranks
        # Tokenise each distinct prompt once, since images make that slow.
        prompts = {id(request.prompt): request.prompt for request in requests}
        tokenized = {key: generation.tokenize(prompt, with_tools=False) for key, prompt in prompts.items()}
        prompt_ids = [tokenized[id(request.prompt)] for request in requests]
        contexts = [[*ids, *request.prefix] for ids, request in zip(prompt_ids, requests, strict=True)]
        limits = [self._max_new_tokens(request) for request in requests]
        local_options = [SamplingOptions(limit, r.temperature) for limit, r in zip(limits, requests, strict=True)]
        all_requests = ranks.gather(list(zip(map(len, contexts), local_options, strict=True)))
        self._warn_of_long_requests([(length, options.max_tokens) for length, options in all_requests])

        # All ranks must send equally many requests. So a skipped one is sent too: as one token, asking for one token.
        sent_contexts = [context if self._fits_vllm(len(context)) else context[:1] for context in contexts]
        all_options = [
            options if self._fits_vllm(length) and options.max_tokens != 0 else SamplingOptions(1)
            for length, options in all_requests
        ]
        images = [
            find_images(request.prompt) if self._fits_vllm(len(context)) else []
            for request, context in zip(requests, contexts, strict=True)
        ]
        sampled = generation.generate(sent_contexts, images, all_options, self.sampler)

        completion_ids = []
        for i, request in enumerate(requests):
            if self._fits_vllm(len(contexts[i])) and not self._is_placeholder(request.prefix):
                completion_ids.append([*request.prefix, *sampled.ids[i][: limits[i]]])
            else:
                completion_ids.append(list(self._placeholder))
        return prompt_ids, completion_ids, sampled

    def _max_new_tokens(self, request: Request) -> int | None:
        """Return the most tokens to sample for the request, or None if there is no limit."""
        limit = self._backend.args.max_completion_length
        if request.max_tokens or limit is None:
            return request.max_tokens
        return max(limit - len(request.prefix), 0)

    # Requests that are too long

    def _fits_vllm(self, length: int) -> bool:
        """Return whether vLLM has room to generate a token after this many. Without vLLM, everything fits."""
        max_length = self._backend.generation.vllm_max_length
        return max_length is None or length < max_length

    def _is_placeholder(self, ids: Ids) -> bool:
        """The placeholder has two tokens, so reading a third rules out any longer completion."""
        return self._backend.generation.vllm_max_length is not None and tuple(ids[:3]) == self._placeholder

    def _mark_skipped(self, rollout: Rollout) -> Rollout:
        """Make a placeholder rollout one that nothing scores or trains on, and cut its prompt to fit the context."""
        max_length = self._backend.generation.vllm_max_length
        assert max_length is not None
        return rollout.replace(
            prompt_ids=rollout.prompt_ids[-max(max_length - len(self._placeholder), 1) :],
            images=(),
            finished=False,
            mask=(False,) * len(self._placeholder),
            rewards=dict.fromkeys(self._scorer.aggregator.weights),
            advantage=0.0,
        )

    def _warn_of_long_requests(self, requests: Sequence[tuple[int, int | None]]) -> None:
        """Warn if a request is skipped, or may outgrow the context. Plugins may put whole completions into prompts.

        Args:
            requests: For each request of each rank, the length of its prompt and prefix, and its limit on new tokens.
        """
        log, vllm_limit = self._backend.log, self._backend.generation.vllm_max_length
        longest_prompt = max(length for length, _ in requests)
        if not self._fits_vllm(longest_prompt):
            log.warn_once(
                "skipped request",
                f"A prompt of {longest_prompt:,} tokens fills vLLM's maximum length of {vllm_limit:,}, so it is "
                "skipped, as any other prompt that long will be. The metric <plugin>/requests_skipped counts them. "
                "Raise vllm_max_model_length, or the server's --max-model-len: `trl-ext check` says how far.",
            )
        longest = max((length + (new or 0) for length, new in requests if self._fits_vllm(length)), default=0)
        # A model with rotary positions raises no error when it runs past its context.
        config = self._backend.policy.model.config
        limit = vllm_limit or getattr(config.get_text_config(), "max_position_embeddings", None)
        if limit and longest > limit:
            if vllm_limit:
                problem = f"vLLM cuts it at its maximum length of {limit}. Raise that, or lower max_completion_length"
            else:
                problem = (
                    f"the model's context is {limit}. Lower max_completion_length, or use a model with a longer context"
                )
            log.warn_once("long request", f"A prompt and its completion may take {longest} tokens, but {problem}.")

    # Rollouts that plugins inject

    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int], max_tokens: int | None
    ) -> Rollout:
        """Build an unscored rollout whose completion is `prefix` and then `text`. Any one rank may call this.

        Args:
            finished: Whether to add the tokens that end the assistant's turn.
            max_tokens: The most tokens of `text` to keep. None means `max_completion_length`.
        """
        prompt_ids = self._backend.generation.tokenize(prompt)
        if self._is_placeholder(prefix):
            rollout = self._mark_skipped(self.make_rollout(prompt_ids, prefix))
        else:
            text_ids = self._encoder.encode(prompt, prompt_ids, text, finished, prefix)
            completion_ids = [*prefix, *text_ids[: max_tokens or self._backend.args.max_completion_length]]
            if not completion_ids:
                raise ValueError("an unfinished rollout needs some text")
            rollout = self.make_rollout(prompt_ids, completion_ids, self.images.to_keys(find_images(prompt)))
        return rollout.replace(id=next(self._text_rollout_ids))

    def count_injected(self, rollouts: Sequence[Rollout]) -> None:
        """Count the tokens in plugins' rollouts that were not generated for this batch."""
        for rollout in rollouts:
            if not rollout.fresh:
                self._token_counts.injected += rollout.length - self._generated_tokens.get(rollout.id, 0)

    def make_rollout(
        self,
        prompt_ids: Ids,
        completion_ids: Ids,
        images: tuple[ImageKey, ...] = (),
        episode: Episode | None = None,
        meta: Mapping[str, Any] | None = None,
        text: str | None = None,
    ) -> Rollout:
        """Build a rollout without an id or rewards. Under `mask_truncated_completions`, an unfinished one is masked."""
        generation = self._backend.generation
        finished = int(completion_ids[-1]) in (*generation.stop_ids, generation.tokenizer.pad_token_id)
        is_masked = self._backend.args.mask_truncated_completions and not finished
        return Rollout(
            prompt_ids=intern_ids(prompt_ids),
            completion_ids=intern_ids(completion_ids),
            text=decode_ids(generation.tokenizer, completion_ids) if text is None else text,
            finished=finished,
            mask=(False,) * len(completion_ids) if is_masked else (),
            step=self._backend.loop.step,
            meta=dict(meta or {}),
            episode=episode,
            images=images,
        )


def _read_sampler_reports(completions: Completions) -> list[TrlReport]:
    """Return the log-probs and candidate sets that the sampler reported for each of this rank's rollouts.

    A reported −inf counts as unknown, since it cannot be the log-prob of a token that was sampled.
    """
    if completions.logps is None:
        return [TrlReport()] * len(completions.ids)
    reports = []
    for i, ids in enumerate(completions.ids):
        logps = pack_floats(completions.logps[i]).array
        sets = pack_candidate_sets(ids, completions.candidates[i]) if completions.candidates else None
        known = pack_floats(np.where(logps > VLLM_MINUS_INFINITY, logps, np.nan))
        reports.append(TrlReport(known, truncation=Truncation(sets)))
    return reports
