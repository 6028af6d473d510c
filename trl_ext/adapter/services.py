"""The services that plugins call, built on TRL's own generation and scoring."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar, cast

import torch

from trl_ext.adapter import completions_log
from trl_ext.adapter.forward import at_temperature, forward, frozen
from trl_ext.adapter.ranks import Ranks
from trl_ext.adapter.sampling import Sampling, with_budget
from trl_ext.adapter.scores import Scorer
from trl_ext.errors import UsageError
from trl_ext.fast.packing import Row
from trl_ext.patching import patched, recorded
from trl_ext.quoting import quoted
from trl_ext.types import Group, LogProbs, Prompt, Request, Rollout

T = TypeVar("T")
_THINK = "<think>"
_RECORDED_BATCHES = 16


class Sampled(NamedTuple):
    """What TRL reported about a fresh rollout, beyond what a Rollout holds."""

    logps: tuple[float, ...] | None
    log_columns: dict[str, Any]


def _row(rollout: Rollout) -> Row:
    return Row(rollout.prompt_ids, rollout.completion_ids)


class Services:
    def __init__(self, trainer: Any, scorer: Scorer) -> None:
        self._trainer, self._scorer = trainer, scorer
        self.ranks = Ranks(trainer.accelerator)
        self.device: torch.device = trainer.accelerator.device
        self.reward_weights, self.correctness_reward = scorer.weights, scorer.correctness_reward
        self._rows_at_once: int = trainer.args.generation_batch_size // self.ranks.count
        self._rollout_fields: set[str] = set()
        self._warned_of_context = False
        self.spent = Counter[str]()
        self.start_batch(0)

    def apart(self, batch: int, rows_at_once: int) -> "Services":
        """Services for work outside training, which leave no trace in these."""
        other = Services(self._trainer, self._scorer)
        other._rows_at_once = rows_at_once
        other.start_batch(batch)
        return other

    def take_spent(self) -> dict[str, int]:
        """The generated and injected tokens since the last call."""
        spent, self.spent = self.spent, Counter()
        return dict(spent)

    def count_injected(self, rollouts: Sequence[Rollout], step: int) -> None:
        """Of the rows that plugins put in, count each token that was not generated for this batch."""
        for rollout in rollouts:
            if not rollout.fresh:
                ids = rollout.completion_ids
                self.spent["injected_tokens"] += len(ids) - self._generated.get(hash(ids), 0) * (rollout.step == step)

    def start_batch(self, batch: int) -> None:
        """Forget all that was known of the previous policy."""
        self._logprobs: dict[Row, LogProbs] = {}
        self._sampled: dict[Row, Sampled] = {}
        self._generated: dict[int, int] = {}
        self._sampling = Sampling(self._trainer, batch)

    def sampled_entropy(self, groups: Sequence[Group]) -> float | None:
        """The mean over these drawn groups' tokens, as TRL's `entropy` is, if the sampler recorded it."""
        rollouts = [rollout for group in groups for rollout in group.rollouts if any(rollout.mask)]
        if not rollouts or not all(_row(rollout) in self._sampling.recorded for rollout in rollouts):
            return None
        entropies = [self._sampling.recorded[_row(rollout)].entropy for rollout in rollouts]
        return sum(map(sum, entropies)) / sum(map(len, entropies))

    def sampled(self, rollout: Rollout) -> Sampled:
        """Empty for a row that was injected, or whose tokens were changed."""
        nothing = Sampled(None, {})
        return self._sampled.get(_row(rollout), nothing) if rollout.fresh else nothing

    def draw(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None = None) -> list[Group]:
        size = self._trainer.num_generations
        at_once = self._trainer.args.generation_batch_size // size
        rollouts: list[Rollout] = []
        for start in range(0, len(prompts), at_once):
            ids = list(range(len(prompts))[start : start + at_once])
            spare = -len(ids) % (self.ranks.count // math.gcd(self.ranks.count, size))  # whole groups, equal shares
            own = self.ranks.shard([(i, j) for i in ids + ids[-1:] * spare for j in range(size)])
            inputs = [copy.deepcopy(dict(prompts[i].row)) for i, _ in own]
            rollouts += self._draw(inputs, [requests[i][j] for i, j in own] if requests else None)[: len(ids) * size]
        given = sum(len(request.prefix) for part in requests or () for request in part)
        self.spent["generated_tokens"] += sum(len(rollout.completion_ids) for rollout in rollouts) - given
        self.spent["injected_tokens"] += given
        return [group.with_rollouts(rollouts[i * size : (i + 1) * size]) for i, group in enumerate(prompts)]

    def _draw(self, inputs: list[dict[str, Any]], requests: list[Request] | None) -> list[Rollout]:
        trainer, columns = self._trainer, set(inputs[0])
        completions_log.clear(trainer, len(inputs) * self.ranks.count)
        with (
            self._sampling.installed() if requests is None else self._answered(inputs, requests),
            recorded(trainer, "_generate") as generated,
            recorded(trainer, "_calculate_rewards") as rewards,
            # Old and reference log-probs wait until it is known which rows are trained on.
            patched(trainer, _get_per_token_logps_and_entropies=lambda *args, **kwargs: (None, None, None)),
        ):
            trainer._generate_and_score_completions(inputs)
        self._rollout_fields |= set(inputs[0]) - columns
        prompt_ids, completion_ids, masks, _, logps = generated[0][:5]
        local = [
            (
                self._rollout(
                    prompt_ids[i], completion_ids[i], () if masks is None else masks[i], requests and requests[i].meta
                ),
                None if logps is None else tuple(math.nan if value is None else float(value) for value in logps[i]),
            )
            for i in range(len(inputs))
        ]
        rollouts = []
        extras = completions_log.extra_columns(trainer)
        for i, ((rollout, row_logps), scores) in enumerate(
            zip(self.ranks.gather(local), rewards[0].tolist(), strict=True)
        ):
            rollouts.append(self._scorer.apply(rollout, scores))
            self._sampled[_row(rollout)] = Sampled(row_logps, {name: values[i] for name, values in extras.items()})
        return rollouts

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        results = self.ranks.map(self._generate, requests, self._rows_at_once)
        for request, (rollout, sampled) in zip(requests, results, strict=True):
            self._generated[hash(rollout.completion_ids)] = len(rollout.completion_ids) - len(request.prefix)
            self.spent["generated_tokens"] += sampled
        # A plugin may sample the whole dataset within one batch. What is forgotten here can be computed again.
        extra = [row for row in self._sampling.recorded if row not in self._sampled]
        for row in extra[: -_RECORDED_BATCHES * self._trainer.args.generation_batch_size]:
            del self._sampling.recorded[row]
        return [rollout for rollout, _ in results]

    def _generate(self, requests: list[Request]) -> list[tuple[Rollout, int]]:
        """Each rollout, and how many tokens were sampled for it."""
        prompts, completions, (tails, *_) = self._complete(requests)
        return [
            (self._rollout(ids, completion, meta=request.meta), len(tail))
            for ids, completion, request, tail in zip(prompts, completions, requests, tails, strict=True)
        ]

    def _complete(self, requests: list[Request]) -> tuple[list[list[int]], list[list[int]], Any]:
        """The ids of the prompts and the completions, and what TRL returned. All are sampled to the largest budget."""
        prompts = [self.tokenize(request.prompt) for request in requests]
        contexts = [[*ids, *request.prefix] for ids, request in zip(prompts, requests, strict=True)]
        limit = self._trainer.max_completion_length
        budgets = [r.max_tokens or (limit and max(limit - len(r.prefix), 0)) for r in requests]
        all_budgets = self.ranks.gather(budgets)
        self._check_context(self.ranks.gather([len(ids) + (n or 0) for ids, n in zip(contexts, budgets, strict=True)]))
        most = None if None in all_budgets else max(*all_budgets, 1)
        # One generation each: asked for more, vLLM's server mode would send only every nth prompt.
        with self._sampling.installed(), with_budget(self._trainer, most):
            result = self._trainer._generate_single_turn(contexts, None, {}, 1)
        parts = zip(requests, result[0], budgets, strict=True)
        return prompts, [[*request.prefix, *tail[:budget]] for request, tail, budget in parts], result

    def _check_context(self, lengths: Sequence[int]) -> None:
        """Plugins put whole attempts into prompts. Past its context, a model with rotary positions raises no error."""
        config = self._trainer.accelerator.unwrap_model(self._trainer.model).config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        if limit and max(lengths) > limit and not self._warned_of_context:
            self._warned_of_context = True
            self._trainer._warn(
                f"A plugin's prompt and its completion may take {max(lengths)} tokens, but the model's context is "
                f"{limit}. Lower max_completion_length, or use a model with a longer context."
            )

    def _answered(self, inputs: list[dict[str, Any]], requests: list[Request]) -> AbstractContextManager[None]:
        """Within it, TRL takes the completions of these requests for its own samples."""
        _, completions, (_, logps, *rest) = self._complete(requests)
        if logps is not None:  # NaN is "no correction": for a prefix, and for what was sampled under another prompt
            logps = [
                ([math.nan] * len(request.prefix) + list(own))[: len(ids)]
                if request.prompt == row["prompt"]
                else [math.nan] * len(ids)
                for row, request, ids, own in zip(inputs, requests, completions, logps, strict=True)
            ]
        return patched(self._trainer, _generate_single_turn=lambda *_: (completions, logps, *[None] * len(rest)))

    def rollout_from_text(self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int]) -> Rollout:
        tokenizer, prompt_ids = self._trainer._tokenizer, self.tokenize(prompt)
        if text.lstrip().startswith(_THINK) and tokenizer.decode(prompt_ids[-8:]).rstrip().endswith(_THINK):
            text = text.lstrip().removeprefix(_THINK).lstrip("\n")  # the chat template has opened it already
        ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        ids = [*prefix, *(ids + [tokenizer.eos_token_id] * finished)[: self._trainer.max_completion_length]]
        if not ids:
            raise ValueError("an unfinished rollout needs some text")
        return self._rollout(prompt_ids, ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._trainer._tokenizer.decode(list(ids), skip_special_tokens=True))

    def quote(self, text: str) -> str:
        return quoted(text, self._trainer._tokenizer)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        def waits(rollout: Rollout) -> bool:
            return not rollout.rewards and rollout.advantage is None

        unscored = [(group, rollout) for group in groups for rollout in group.rollouts if waits(rollout)]
        scores = iter(self.ranks.map(self._score, unscored, self._rows_at_once))
        return [
            group.with_rollouts([self._scorer.apply(r, next(scores)) if waits(r) else r for r in group.rollouts])
            for group in groups
        ]

    def _score(self, rows: list[tuple[Group, Rollout]]) -> list[list[float]]:
        trainer = self._trainer
        inputs = [dict.fromkeys(self._rollout_fields) | copy.deepcopy(dict(group.row)) for group, _ in rows]
        prompts = [row["prompt"] for row in inputs]
        given = {
            "prompt_ids": [list(rollout.prompt_ids) for _, rollout in rows],
            "completion_ids": [list(rollout.completion_ids) for _, rollout in rows],
            "logprobs": None,
        }
        # TRL's metrics describe the policy's own rollouts, so these rows write theirs to scratch.
        scratch: dict[str, Any] = {"_pending_metrics": defaultdict(list), "_pending_extra_logs": defaultdict(list)}
        scratch["_metrics"] = defaultdict(lambda: defaultdict(list))
        with (
            patched(trainer, rollout_func=lambda *_: given, use_vllm=False, **scratch),
            patched(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
        ):
            completions = trainer._generate(prompts)[3]  # decoded exactly as sampled ones are
            scores = trainer._calculate_rewards(inputs, prompts, completions, given["completion_ids"])
        return self.ranks.shard(scores.tolist())

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None = None) -> list[LogProbs]:
        rows, known = [_row(rollout) for rollout in rollouts], self._sampling.recorded
        if temperature not in (None, self._trainer.temperature):
            with at_temperature(self._trainer, temperature):
                return self._forward(rows, reference=False)
        computed = iter(self.policy_logprobs([row for row in rows if row not in known]))
        return [known[row] if row in known else next(computed) for row in rows]

    def policy_logprobs(self, rows: Sequence[Row]) -> list[LogProbs]:
        """From the training path, whose rounding a ratio's denominator should share."""
        missing = [row for row in dict.fromkeys(rows) if row not in self._logprobs]
        self._logprobs.update(zip(missing, self._forward(missing, reference=False), strict=True))
        return [self._logprobs[row] for row in rows]

    def policy_moved(self) -> None:
        """Forget the log-probs that were kept, since an optimiser step has made them stale."""
        self._logprobs, self._sampling.recorded = {}, {}

    def reference_logprobs(self, rows: Sequence[Row]) -> list[LogProbs]:
        return self._forward(rows, reference=True)

    def _forward(self, rows: Sequence[Row], reference: bool) -> list[LogProbs]:
        if not rows:
            return []
        with frozen(self._trainer, reference) as model:

            def run(share: list[Row]) -> list[LogProbs]:
                lengths = [len(row.completion_ids) for row in share]
                output = forward(self._trainer, model, share, max(lengths), self._trainer.fast_paths)
                values = zip(output.logps.tolist(), output.entropy.tolist(), lengths, strict=True)
                return [LogProbs(tuple(logps[:n]), tuple(entropy[:n])) for logps, entropy, n in values]

            return self.ranks.map(run, rows, self._trainer.args.per_device_train_batch_size)

    def once(self, function: Callable[[], T]) -> T:
        with self.together():
            result = function() if self.ranks.index == 0 else None
        return cast(T, self.ranks.first(result))

    def agree(self) -> None:
        self.ranks.agree()

    def together(self) -> AbstractContextManager[None]:
        return self.ranks.together()

    def tokenize(self, prompt: Prompt) -> list[int]:
        prompt_ids, images, _ = self._trainer._tokenize_prompts([prompt])
        if images:
            raise UsageError("Plugins do not support images in prompts.")
        return list(prompt_ids[0])

    def _rollout(self, prompt_ids: Any, completion_ids: Any, mask: Sequence[int] = (), meta: Any = None) -> Rollout:
        trainer = self._trainer
        finished = int(completion_ids[-1]) in (*trainer.eos_token_ids, trainer._tokenizer.pad_token_id)
        if trainer.mask_truncated_completions and not finished:
            mask = [0] * len(completion_ids)
        return Rollout(
            prompt_ids=prompt_ids,
            completion_ids=completion_ids,
            text=self.decode(completion_ids),
            finished=finished,
            mask=tuple(map(bool, mask)),
            step=trainer.state.global_step,
            meta=dict(meta or {}),
        )
