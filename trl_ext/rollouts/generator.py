"""Makes one batch's rollouts: the policy's own groups, the completions that plugins ask for, and written rows."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trl_ext.api.episodes import Episode, ImageKey
from trl_ext.api.types import Group, Prompt, Request, Rollout
from trl_ext.backend.records import Backend, Completions, GenerationOutput, Ids, Sampler, SamplingOptions
from trl_ext.backend.tokenization import CompletionEncoder, decode_ids
from trl_ext.errors import UsageError
from trl_ext.models.forward import ImageStore
from trl_ext.models.log_probs import CacheKey, LogProbStore, make_cache_key
from trl_ext.models.remote import VLLM_MINUS_INFINITY
from trl_ext.rollouts.metrics import GenerationRecord, merge_generation_metrics
from trl_ext.rollouts.scorer import RolloutScorer
from trl_ext.utils.images import find_images, prompt_with_images
from trl_ext.utils.packed import PackedValues, intern_ids, pack_floats

_IDS_IN_A_BATCH = 2**32


@dataclass
class TokenCounts:
    """Tokens that the policy generated, and tokens that plugins put into batches without generating them."""

    generated: int = 0
    injected: int = 0

    def pop_counts(self) -> dict[str, int]:
        """The counts since the last call."""
        counts = {"generated_tokens": self.generated, "injected_tokens": self.injected}
        self.generated = self.injected = 0
        return counts


class TrlReport(NamedTuple):
    """What the trainer reported about a drawn rollout, beyond what a Rollout holds."""

    logps: PackedValues | None = None
    log_columns: Mapping[str, Any] = {}


class RolloutGenerator:
    """`rows_at_once` is the most completions that a rank samples in one call."""

    def __init__(
        self,
        backend: Backend,
        scoring: RolloutScorer,
        writer: CompletionEncoder,
        images: ImageStore,
        costs: TokenCounts,
        rows_at_once: int,
    ) -> None:
        self._backend, self._scoring, self._writer, self.images = backend, scoring, writer, images
        agent = backend.generation.agent
        self.generates_episodes: bool | None = (
            None if agent.rollout_func and not agent.always_episodes else agent.always_episodes
        )
        """None until a `rollout_func` has shown whether it returns episodes."""
        self.needs_turns = False
        """Whether a plugin reads the turns' rewards and states."""
        self._costs, self._rows_at_once = costs, rows_at_once
        self._draws: list[GenerationRecord] = []
        self._warned_of_context = self._warned_of_skipping = self._warned_of_turns = False
        self._placeholder = (backend.generation.tokenizer.pad_token_id,) * 2
        """The tokens of a skipped request's row. A sampled completion is not made of padding."""

    def start_batch(self, batch: int, log_probs: LogProbStore) -> None:
        self._log_probs = log_probs
        self._reported: dict[tuple[int | None, tuple[int, ...]], TrlReport] = {}
        self._drawn_rows: set[CacheKey] = set()
        self._generated_tokens: dict[int | None, int] = {}
        # Written rows are numbered apart, since `run.once` may write them on one rank alone.
        self._sampled_ids = itertools.count(batch * _IDS_IN_A_BATCH, 2)
        self._written_ids = itertools.count(batch * _IDS_IN_A_BATCH + 1, 2)

    @property
    def sampler(self) -> Sampler | None:
        return self._log_probs.sampler

    # The policy's own groups

    def generate_groups(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None) -> list[Group]:
        """Each of these groups with its rollouts, sampled and scored. `requests` holds one for each rollout."""
        args = self._backend.args
        at_once = args.generation_batch_size // args.num_generations
        groups: list[Group] = []
        self.images.index_dataset_images(prompts)
        for start in range(0, len(prompts), at_once):
            part = slice(start, start + at_once)
            groups += self._generate_chunk(prompts[part], requests[part] if requests else None)
        given = sum(len(request.prefix) for of_group in requests or () for request in of_group)
        self._costs.generated += sum(row.length for group in groups for row in group.rollouts) - given
        self._costs.injected += given
        return groups

    def _generate_chunk(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None) -> list[Group]:
        ranks, size = self._backend.ranks, self._backend.args.num_generations
        own = ranks.shard([(i, j) for i in self._with_spares(len(prompts)) for j in range(size)])
        rows = [copy.deepcopy(dict(prompts[i].row)) for i, _ in own]
        own_requests = [requests[i][j] for i, j in own] if requests else None
        given = self._answer(own_requests, rows) if own_requests else None
        drawn = self._backend.generation.generate_and_score(rows, self.sampler, given)
        self._scoring.rollout_fields |= drawn.rollout_fields

        every = ranks.gather(list(zip(self.to_rollouts(drawn, own_requests), _sampler_logps(drawn), strict=True)))
        wanted = every[: len(prompts) * size]  # without the spares
        rollouts = []
        for i, (rollout, logps) in enumerate(wanted):
            rollout = rollout.replace(id=next(self._sampled_ids))
            log_columns = {name: values[i] for name, values in drawn.log_columns.items()}
            self._reported[rollout.id, rollout.prompt_ids] = TrlReport(logps, log_columns)
            if self.sampler is not None:
                self._drawn_rows.add(make_cache_key(rollout))
            was_skipped = bool(rollout.rewards)
            rollouts.append(rollout if was_skipped else self._scoring.aggregator.apply(rollout, drawn.scores[i]))
        groups = [group.with_rollouts(rollouts[i * size : (i + 1) * size]) for i, group in enumerate(prompts)]
        groups = self._scoring.equalize_tied_rewards(groups)
        lengths = [rollout.length for rollout, _ in wanted]
        metrics, skipped = dict(drawn.metrics), sum(bool(rollout.rewards) for rollout, _ in wanted)
        if requests and self._backend.generation.vllm_max_length:
            metrics["completions/skipped_ratio"] = [skipped / len(wanted)]
        padded = len(every) > len(wanted) or skipped > 0  # so TRL's own reward metrics count rows that they should not
        self._draws.append(GenerationRecord(metrics, groups, lengths, padded))
        return groups

    def _with_spares(self, count: int) -> list[int]:
        """The numbers of `count` prompts, with some repeated so that the ranks get equal shares.

        If a full batch gives each rank whole groups, so does a smaller round.
        """
        args, ranks = self._backend.args, self._backend.ranks.count
        gives_whole_groups = args.generation_batch_size // args.num_generations % ranks == 0
        multiple = ranks if gives_whole_groups else ranks // math.gcd(ranks, args.num_generations)
        return [i % count for i in range(count + -count % multiple)]

    def to_rollouts(self, drawn: GenerationOutput, requests: Sequence[Request] | None = None) -> list[Rollout]:
        """This rank's rows, unscored."""
        self._note_episodes(drawn)
        rollouts = []
        for i, ids in enumerate(drawn.completions.ids):
            episode = None
            if drawn.episodes is not None:
                episode = dataclasses.replace(drawn.episodes[i], images=self.images.to_keys(drawn.tool_images[i]))
            images, meta = self.images.to_keys(drawn.prompt_images[i]), requests[i].meta if requests else {}
            rollout = self._rollout(drawn.prompt_ids[i], ids, images, episode, meta, drawn.texts[i])
            rollouts.append(self._skipped(rollout) if requests and self._is_placeholder(ids) else rollout)
        self._log_probs.gather_records(rollouts)
        return rollouts

    def probe_rollout_func(self, group: Group) -> None:
        """Draw for one prompt, only to see whether the `rollout_func` returns episodes."""
        count = len(self._with_spares(1)) * self._backend.args.num_generations // self._backend.ranks.count
        rows = [copy.deepcopy(dict(group.row)) for _ in range(count)]
        self._note_episodes(self._backend.generation.generate_and_score(rows, None, None))

    def _note_episodes(self, drawn: GenerationOutput) -> None:
        if not self._backend.generation.agent.rollout_func:
            return
        of_all_ranks = self._backend.ranks.gather([(drawn.episodes is not None, drawn.turn_field_error)])
        self.generates_episodes = self.generates_episodes or any(has_episodes for has_episodes, _ in of_all_ranks)
        fault = next((fault for _, fault in of_all_ranks if fault), None)
        if fault and self.needs_turns:
            raise UsageError(fault)
        if fault and not self._warned_of_turns:  # the field may be meant for a reward function alone
            self._warned_of_turns = True
            self._backend.log.warn(f"{fault} Until then, only the reward functions get that field.")

    def _answer(self, requests: Sequence[Request], rows: Sequence[Mapping[str, Any]]) -> Completions:
        """The completions of shaped requests, for the trainer to take as its own samples."""
        _, ids, sampled = self._complete(requests)
        if sampled.logps is None:
            return Completions(ids, None)
        temperature = self._backend.args.temperature
        logps = []  # NaN is "no correction": for a prefix, and for what was sampled in another way
        for row, request, completion, own in zip(rows, requests, ids, sampled.logps, strict=True):
            is_as_usual = request.prompt == prompt_with_images(row) and request.temperature in (None, temperature)
            if is_as_usual and not self._is_placeholder(completion):
                logps.append([*[math.nan] * len(request.prefix), *own][: len(completion)])
            else:
                logps.append([math.nan] * len(completion))
        return Completions(ids, logps)

    def trl_report(self, rollout: Rollout) -> TrlReport:
        """What the trainer reported of this row. Nothing, if it was injected or its tokens were changed."""
        return self._reported.get((rollout.id, rollout.prompt_ids), TrlReport()) if rollout.fresh else TrlReport()

    def log_generation_metrics(self) -> None:
        """Give the trainer's metrics one entry for all that has been drawn since the last call."""
        if not self._draws:
            return
        args, log = self._backend.args, self._backend.log
        by_group = args.scale_rewards != "batch" and args.multi_objective_aggregation == "sum_then_normalize"
        metrics, self._draws = merge_generation_metrics(self._draws, by_group), []
        log.set("num_tokens", metrics.pop("num_tokens"))  # a running total
        for name, value in metrics.items():
            log.add(name, value)

    # Completions that plugins ask for

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        """One rollout for each request, in order. It is unscored, unless the request was skipped."""
        rollouts = []
        results = self._backend.ranks.map(self._generate, requests, self._rows_at_once)
        for request, (rollout, sampled) in zip(requests, results, strict=True):
            given = 0 if rollout.rewards else len(request.prefix)  # a placeholder is no injected text
            rollouts.append(self.register_rollout(rollout, sampled, kept=len(rollout.completion_ids) - given))
        self.evict_oldest_records()
        return rollouts

    def register_rollout(self, rollout: Rollout, sampled: int, kept: int | None = None) -> Rollout:
        """A plugin's row with its id. So many tokens were `sampled` for it, of which it has `kept` all by default."""
        rollout = rollout.replace(id=next(self._sampled_ids))
        self._generated_tokens[rollout.id] = sampled if kept is None else kept
        self._costs.generated += sampled
        return rollout

    def evict_oldest_records(self) -> None:
        self._log_probs.evict_oldest(but=self._drawn_rows)

    def _generate(self, requests: list[Request]) -> list[tuple[Rollout, int]]:
        """Each rollout of this rank, and how many tokens were sampled for it."""
        prompt_ids, ids, sampled = self._complete(requests)
        images = [self.images.to_keys(find_images(request.prompt)) for request in requests]
        results = []
        for i, request in enumerate(requests):
            rollout = self._rollout(prompt_ids[i], ids[i], images[i], meta=request.meta)
            if self._is_placeholder(ids[i]):
                results.append((self._skipped(rollout), 0))
            else:
                results.append((rollout, len(sampled.ids[i])))
        self._log_probs.gather_records([rollout for rollout, _ in results])
        return results

    def _complete(self, requests: Sequence[Request]) -> tuple[list[list[int]], list[list[int]], Completions]:
        """The prompts' ids, the completions' ids, and what was sampled. A skipped request gets the placeholder."""
        generation, ranks = self._backend.generation, self._backend.ranks
        distinct = {id(request.prompt): request.prompt for request in requests}  # images make tokenising slow
        tokenized = {key: generation.tokenize(prompt, with_tools=False) for key, prompt in distinct.items()}
        prompt_ids = [tokenized[id(request.prompt)] for request in requests]
        contexts = [[*ids, *request.prefix] for ids, request in zip(prompt_ids, requests, strict=True)]
        budgets = [self._budget(request) for request in requests]
        orders = [
            SamplingOptions(budget, request.temperature) for budget, request in zip(budgets, requests, strict=True)
        ]
        of_all_ranks = ranks.gather(list(zip(map(len, contexts), orders, strict=True)))
        self._warn_of_context([(length, order.max_tokens) for length, order in of_all_ranks])

        # Ranks need equal shares, so a request that does not fit is sent too, as one token that asks for one.
        sent = [context if self._fits(len(context)) else context[:1] for context in contexts]
        asked = [
            order if self._fits(length) and order.max_tokens != 0 else SamplingOptions(1)
            for length, order in of_all_ranks
        ]
        pairs = zip(requests, contexts, strict=True)
        images = [find_images(request.prompt) if self._fits(len(context)) else [] for request, context in pairs]
        sampled = generation.generate(sent, images, asked, self.sampler)
        ids = []
        for i, request in enumerate(requests):
            if self._fits(len(contexts[i])) and not self._is_placeholder(request.prefix):
                ids.append([*request.prefix, *sampled.ids[i][: budgets[i]]])
            else:
                ids.append(list(self._placeholder))
        return prompt_ids, ids, sampled

    def _budget(self, request: Request) -> int | None:
        """The most tokens to sample for this request. None if there is no limit."""
        limit = self._backend.args.max_completion_length
        if request.max_tokens or limit is None:
            return request.max_tokens
        return max(limit - len(request.prefix), 0)

    # Requests that do not fit

    def _fits(self, length: int) -> bool:
        """Whether vLLM has room for a token after so many. It would refuse the whole call for one that has none."""
        context = self._backend.generation.vllm_max_length
        return context is None or length < context

    def _is_placeholder(self, ids: Ids) -> bool:
        return self._backend.generation.vllm_max_length is not None and tuple(ids[:3]) == self._placeholder

    def _skipped(self, rollout: Rollout) -> Rollout:
        """The row as one that nothing scores or trains on, with a prompt that fits the context."""
        context = self._backend.generation.vllm_max_length
        assert context is not None
        return rollout.replace(
            prompt_ids=rollout.prompt_ids[-max(context - len(self._placeholder), 1) :],
            images=(),
            finished=False,
            mask=(False,) * len(self._placeholder),
            rewards=dict.fromkeys(self._scoring.aggregator.weights),
            advantage=0.0,
        )

    def _warn_of_context(self, requests: Sequence[tuple[int, int | None]]) -> None:
        """Plugins put whole attempts into prompts. `requests` holds each one's length and budget."""
        log, of_vllm = self._backend.log, self._backend.generation.vllm_max_length
        longest = max(length for length, _ in requests)
        if not self._fits(longest) and not self._warned_of_skipping:
            self._warned_of_skipping = True
            log.warn(
                f"A prompt of {longest:,} tokens fills vLLM's maximum length of {of_vllm:,}, so it is skipped, as any "
                "other such will be. See the metrics <plugin>/requests_skipped. Raise vllm_max_model_length, or the "
                "server's --max-model-len: `trl-ext check` says how far."
            )
        most = max((length + (budget or 0) for length, budget in requests if self._fits(length)), default=0)
        # Past its context, a model with rotary positions raises no error.
        limit = of_vllm or getattr(self._backend.policy.model.config.get_text_config(), "max_position_embeddings", None)
        if limit and most > limit and not self._warned_of_context:
            self._warned_of_context = True
            outcome = (
                f"the model's context is {limit}. Lower max_completion_length, or use a model with a longer context"
            )
            if of_vllm:
                outcome = f"vLLM cuts it at its maximum length of {limit}. Raise that, or lower max_completion_length"
            log.warn(f"A prompt and its completion may take {most} tokens, but {outcome}.")

    # Rows that plugins write

    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int], max_tokens: int | None
    ) -> Rollout:
        """An unscored rollout: the prefix, and the text cut at `max_tokens` or else `max_completion_length`."""
        prompt_ids = self._backend.generation.tokenize(prompt)
        if self._is_placeholder(prefix):
            return self._skipped(self._rollout(prompt_ids, prefix)).replace(id=next(self._written_ids))
        whole = self._writer.encode(prompt, prompt_ids, text, finished, prefix)
        ids = [*prefix, *whole[: max_tokens or self._backend.args.max_completion_length]]
        if not ids:
            raise ValueError("an unfinished rollout needs some text")
        return self._rollout(prompt_ids, ids, self.images.to_keys(find_images(prompt))).replace(
            id=next(self._written_ids)
        )

    def count_injected(self, rollouts: Sequence[Rollout]) -> None:
        """Of the rows that plugins put in, count each token that was not generated for this batch."""
        for rollout in rollouts:
            if not rollout.fresh:
                self._costs.injected += rollout.length - self._generated_tokens.get(rollout.id, 0)

    def _rollout(
        self,
        prompt_ids: Ids,
        ids: Ids,
        images: tuple[ImageKey, ...] = (),
        episode: Episode | None = None,
        meta: Mapping[str, Any] | None = None,
        text: str | None = None,
    ) -> Rollout:
        generation = self._backend.generation
        finished = int(ids[-1]) in (*generation.stop_ids, generation.tokenizer.pad_token_id)
        is_masked = self._backend.args.mask_truncated_completions and not finished
        return Rollout(
            prompt_ids=intern_ids(prompt_ids),
            completion_ids=intern_ids(ids),
            text=decode_ids(generation.tokenizer, ids) if text is None else text,
            finished=finished,
            mask=(False,) * len(ids) if is_masked else (),
            step=self._backend.loop.step,
            meta=dict(meta or {}),
            episode=episode,
            images=images,
        )


def _sampler_logps(drawn: GenerationOutput) -> list[PackedValues | None]:
    """For each of this rank's rows, what the sampler reported. NaN stands for "unknown".

    That includes −inf, which cannot be the log-prob of a token that was sampled.
    """
    if drawn.completions.logps is None:
        return [None] * len(drawn.completions.ids)
    rows = (pack_floats(row).array for row in drawn.completions.logps)
    return [pack_floats(np.where(row > VLLM_MINUS_INFINITY, row, np.nan)) for row in rows]
