"""A plugin's window on the training run."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from trl_ext.api.episodes import EpisodeStart
from trl_ext.api.host import Host, Services, normalization_weights
from trl_ext.api.plugin import Divergence
from trl_ext.api.solutions import read_solutions
from trl_ext.api.types import (
    Group,
    LogProbs,
    Prompt,
    Request,
    Rollout,
    Tokens,
    count_loss_tokens,
    flatten_groups,
    was_skipped,
    with_context,
)
from trl_ext.errors import UsageError, require_columns
from trl_ext.utils.packed import get_packed_field
from trl_ext.utils.text import token_spans

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
_COLLECTIVE = ("divergences", "draw", "further_step", "generate", "logprobs", "once", "sample", "score")


class Run:
    """Facts about the run, a place to report, and the services. Each plugin has its own."""

    name: str
    """The plugin's name in this run."""

    def __init__(self, name: str, host: Host) -> None:
        self.name = name
        self._host = host
        self._rng: tuple[tuple[int, int], np.random.Generator] | None = None
        self._warned: set[str] = set()

    # Facts

    @property
    def args(self) -> Any:
        """The run's `trl.GRPOConfig`. Read it; do not change it."""
        return self._host.args

    @property
    def plugins(self) -> tuple[str, ...]:
        """The names of all the run's plugins, in recipe order."""
        return self._host.plugin_names

    def owners(self, hook: str) -> tuple[str, ...]:
        """The names of the run's other plugins that have this hook, in recipe order."""
        return tuple(name for name in self._host.plugins_with(hook) if name != self.name)

    @property
    def dataset(self) -> Any:
        """The training set, indexed by prompt id. It is None under `trl-ext check --offline`."""
        return self._host.dataset

    @property
    def dataset_size(self) -> int:
        """The number of prompts. It is 0 for a streamed dataset, and under `trl-ext check --offline`."""
        return self._host.dataset_size or 0

    @property
    def batch_prompts(self) -> int:
        """The prompts of one generation batch."""
        return self._host.batch_prompts

    def numbers(self, column: str, order: Sequence[str] = ()) -> NDArray[np.float64]:
        """A column of the training set as numbers, by prompt id. Names count as their places in `order`."""
        require_columns("It", [column], self.dataset[0])
        places, result = {name.casefold(): place for place, name in enumerate(order)}, []
        for number, cell in enumerate(self.dataset[column], 1):
            try:
                result.append(float(places[str(cell).strip().casefold()] if order else cell))
            except (KeyError, TypeError, ValueError):
                result.append(math.nan)
            if not math.isfinite(result[-1]):
                wanted = f"one of {', '.join(order)}" if order else "a number"
                raise UsageError(f"in row {number} of the dataset, {column!r} is {cell!r}. It must be {wanted}.")
        return np.array(result)

    def group(self, prompt_id: int, rollouts: Sequence[Rollout] = ()) -> Group:
        """A group of the plugin's own for any prompt of the training set, such as one of stored rollouts."""
        return Group(int(prompt_id), dict(self.dataset[int(prompt_id)]), tuple(rollouts))

    @property
    def epochs(self) -> float | None:
        """How often the run will visit each prompt, in TRL's order and without refills. None if that is unknown."""
        return self._host.epochs

    @property
    def on_policy(self) -> bool:
        """Whether a batch is used up in one optimiser step, so that every fresh row's importance ratio is 1."""
        return not self.args.gradient_accumulation_steps % (self.args.steps_per_generation * self.args.num_iterations)

    @property
    def epsilons(self) -> tuple[float, float]:
        """How far below and above 1 TRL lets the ratio go: `epsilon`, and `epsilon_high` or else `epsilon` again."""
        low, high = self.args.epsilon, self.args.epsilon_high
        return low, low if high is None else high

    @property
    def can_branch(self) -> bool:
        """Whether `branch` can start past an episode's first turn. It cannot if a `rollout_func` plays them."""
        return self._host.agent.can_replay_turns

    @property
    def correctness_reward(self) -> str:
        """The key in `Rollout.rewards` of the score that decides `correct`. Not known in `setup`."""
        return self._host.services.correctness_reward

    @property
    def reward_weights(self) -> Mapping[str, float]:
        """Each reward function's weight in the total. Not known in `setup`."""
        return self._host.services.reward_weights

    @property
    def model_source(self) -> str:
        """The folder or hub id from which the policy was loaded, beneath any adapter, or "". Not known in `setup`."""
        return self._host.services.model_source

    @property
    def vocabulary(self) -> Mapping[str, int]:
        """The id of each of the policy's tokens. Not known in `setup`."""
        return self._host.services.vocabulary()

    @property
    def drawn(self) -> list[Group]:
        """Every group that has been drawn for this batch so far, unedited."""
        return list(self._host.sampled_groups)

    @property
    def step(self) -> int:
        """The optimiser steps that had been taken when the current batch was generated."""
        return self._host.clock.step

    @property
    def current_step(self) -> int:
        """The optimiser steps taken so far. It is `step`, but for a later update on the same batch."""
        return self._host.clock.current_step

    @property
    def progress(self) -> float:
        """`step` as a share of the run's steps."""
        return self._host.clock.progress

    # Randomness: keyed by the seed, the plugin and the batch, so it is the same on all ranks and after a resume.

    @property
    def rng(self) -> np.random.Generator:
        """The plugin's own generator, for all but the token hooks."""
        self._refuse_on_micro_batch("run.rng")
        clock = self._host.clock
        moment = clock.batch, clock.update
        if self._rng is None or self._rng[0] != moment:
            key = self._key(0, clock.update) if clock.update else self._key()
            self._rng = moment, np.random.default_rng(key)
        return self._rng[1]

    def noise(self, tokens: Tokens) -> torch.Tensor:
        """`(B, T)` uniform draws in [0, 1) that do not depend on how rows are cut into micro-batches."""
        from trl_ext.kernels import keyed_uniform  # here, so that listing plugins need not load torch

        return keyed_uniform(self._key(self._host.clock.iteration), tokens.rows, tokens.mask.shape[1])

    def _key(self, *more: int) -> int:
        parts = [self.args.seed % 2**32, zlib.crc32(self.name.encode()), self._host.clock.batch, *more]
        return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0])

    # Reporting

    def log(
        self, metric: str, value: float | torch.Tensor, *, total: bool = False, weight: float | torch.Tensor = 1.0
    ) -> None:
        """Log `<plugin>/<metric>`: the mean of the values given in a step, on any rank, or with `total` their sum.

        Give a micro-batch's mean over tokens their number as its `weight`, so that its size does not matter.
        """
        self._host.metrics.record(self.name, metric, "sum" if total else "mean", value, weight)

    def count(self, effect: str, amount: float | torch.Tensor) -> None:
        """Count something that the plugin changed, such as "rows_added". Logged per step; totalled in the summary."""
        self._host.metrics.record(self.name, effect, "effect", amount)

    def explain_idle(self, reason: str) -> None:
        """Give the reason that the summary shows if the plugin never counts an effect."""
        self._host.metrics.idle_reasons[self.name] = reason

    def warn(self, message: str) -> None:
        """Warn the user, once for each message."""
        if message not in self._warned:
            self._host.warn(f"{self.name}: {message}")
        self._warned.add(message)

    def warn_if_shorter(self, length: int, unit: Literal["steps", "batches"], advice: str) -> None:
        """In `setup`, warn if the run ends within a schedule of this many optimiser steps, or generation batches.

        `advice` says what then never happens, and which option to lower. `trl-ext check --offline` knows the run's
        length only from `max_steps`.
        """
        if outlasted := self._host.describe_overrun(length, unit):
            self.warn(f"{outlasted} {advice}")

    # Services: each shares its work out over the ranks.

    def draw(self, prompts: int | Sequence[int]) -> list[Group]:
        """Sample and score a group for each of these prompt ids, or for this many prompts not yet drawn.

        They count as the policy's own: they join `drawn`, and TRL's reward metrics. Ids pass no `filter_prompts`.
        """
        self._services("draw")
        if isinstance(prompts, int | np.integer):
            prompts = self._host.select_prompts(int(prompts))
        return self._host.generate_groups(prompts)

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        """Sample one unscored completion for each request, in order, with the run's sampling settings.

        It takes any number, and batches them itself. Each is one turn, without tools, an environment or a
        `rollout_func`: for whole episodes, use `sample`. The tokens count in
        `<plugin>/generated_tokens` and in a run folder's costs, but not in TRL's `num_tokens`.

        A request that fills vLLM's context is skipped, and counted in `<plugin>/requests_skipped`. Its row has no text,
        an empty mask, the advantage 0, and None for each of its `rewards`, so it is neither scored nor trained on.
        """
        rollouts = self._services("generate").generate(requests)
        return self._as_own(rollouts, [len(request.prefix) for request in requests])

    def _as_own(self, rollouts: Sequence[Rollout], given: Sequence[int]) -> list[Rollout]:
        """The rows in this plugin's name. Their tokens are logged, less those that each was `given` to start with."""
        sampled = [max(row.length - n, 0) for row, n in zip(rollouts, given, strict=True) if not was_skipped(row)]
        self.log("generated_tokens", sum(sampled), total=True)
        if self.args.use_vllm:
            self.log("requests_skipped", len(rollouts) - len(sampled), total=True)
        return [rollout.replace(origin=self.name) for rollout in rollouts]

    def sample(self, groups: Sequence[Group], count: int, prompts: Sequence[Prompt] | None = None) -> list[Group]:
        """For each group, a sibling of `count` new rollouts, scored. Unlike `draw`, it adds nothing to `drawn`.

        They are sampled under `prompts`, by default the groups' own. For a prompt that has no group yet, pass
        `run.group(prompt_id)`. Where the run plays episodes, these are whole episodes, and an environment is reset
        with the group's row. The reward functions see the group's own prompt.
        """
        chosen: Sequence[Prompt | None] = [None] * len(groups) if prompts is None else prompts
        sampled = self._play(groups, [[EpisodeStart(prompt)] * count for prompt in chosen])
        return [group.sibling(rows) for group, rows in zip(groups, sampled, strict=True)]

    def branch(self, points: Sequence[tuple[Group, Rollout, int]]) -> list[Rollout | None]:
        """For each (group, row, turn), a scored episode that is that row up to that turn, and sampled from there on.

        Turns are counted from 0. The earlier turns' tool calls are made again, in an environment that has been reset.
        If that gives other observations than the row had, the result is None, and counts in `<plugin>/branches_lost`.
        """
        starts = []
        for _, row, turn in points:
            if not 0 <= turn < len(row.turns) or (turn and not self.can_branch):
                raise ValueError(f"a row of {len(row.turns)} turns cannot branch at turn {turn}; see run.can_branch")
            starts.append([EpisodeStart(turns=tuple(row.completion_ids[t.start : t.end] for t in row.turns[:turn]))])
        results: list[Rollout | None] = []
        for (_, row, turn), (new,) in zip(points, self._play([group for group, _, _ in points], starts), strict=True):
            shared = row.turns[turn].start
            is_same = new.prompt_ids == row.prompt_ids and new.completion_ids[:shared] == row.completion_ids[:shared]
            results.append(new if is_same and len(new.turns) > turn else None)
        self.log("branches_lost", results.count(None), total=True)
        if None in results:
            self.warn(
                "an episode gave other observations when it was played again, so it cannot be branched. Make `reset` "
                f"and the tools depend on the dataset's row alone, such as on a seed. See {self.name}/branches_lost."
            )
        return results

    def _play(self, groups: Sequence[Group], starts: Sequence[Sequence[EpisodeStart]]) -> list[list[Rollout]]:
        sampled = self._services("sample").sample(groups, starts)
        given = [sum(map(len, start.turns)) for of_group in starts for start in of_group]
        rows = iter(self._as_own([row for of_group in sampled for row in of_group], given))
        return [[next(rows) for _ in of_group] for of_group in sampled]

    def rollout_from_text(
        self,
        prompt: Prompt,
        text: str,
        finished: bool = True,
        prefix: Sequence[int] = (),
        max_tokens: int | None = None,
    ) -> Rollout:
        """An unscored rollout: `prefix`, then the text. `finished` ends it, as the policy ends its own completions.

        The text is cut at `max_tokens`, by default `max_completion_length`. If it was to be finished, what is left must
        not be trained on: `finished` is false, the mask is empty and the advantage 0. Leave such a row out.
        """
        rollout = self._services("rollout_from_text").rollout_from_text(prompt, text, finished, prefix, max_tokens)
        continues_a_skipped_row = bool(rollout.rewards)
        if finished and not rollout.finished and not continues_a_skipped_row:
            self._note_too_long(max_tokens)
            rollout = rollout.replace(mask=(False,) * len(rollout.mask), advantage=0.0)
        return rollout.replace(origin=self.name)

    def _note_too_long(self, max_tokens: int | None = None) -> None:
        limit = f"{max_tokens} tokens" if max_tokens else f"max_completion_length ({self.args.max_completion_length})"
        self.log("texts_too_long", 1, total=True)
        self.explain_idle(f"its texts were longer than {limit}")
        self.warn(
            f"a text that is longer than {limit} is not trained on. Raise that limit, or shorten the texts. "
            f"The metric {self.name}/texts_too_long counts them."
        )

    def solution_texts(self, group: Group, column: str) -> list[str]:
        """The solutions in a column of the group's row, for `rollout_from_text`.

        They are `group.texts(column)`, except that a chat keeps its reasoning and its calls, in a form that is not
        meant to be read.
        """
        return read_solutions(group, column)

    def solutions(self, group: Group, column: str, count: int) -> list[Rollout]:
        """Up to `count` of the texts in a column of the group's row, drawn without replacement, as unscored rollouts.

        Those that do not fit in `max_completion_length` are passed over. A group that a plugin made has none.

        With tools or an environment each is played, and comes back scored: a plain text as an episode of one turn,
        and a chat with calls, or an episode that `trl-ext collect` wrote, turn by turn. One that ends before its last
        turn is passed over too, and counts in `<plugin>/solutions_unplayed`.
        """
        texts = self.solution_texts(group, column) if group.drawn else []
        chosen: dict[int, Rollout] = {}
        for index in self.rng.permutation(len(texts)):
            if len(chosen) == count:
                break
            row = self._solution(group, texts[index])
            if row is not None and row.finished:
                chosen[index] = row
        return [chosen[index] for index in sorted(chosen)]

    def _solution(self, group: Group, text: str) -> Rollout | None:
        if not self.can_branch:
            return self.rollout_from_text(group.prompt, text)
        turns = self._services("solutions").solution_turns(group.prompt, text)
        if sum(map(len, turns)) <= (self.args.max_completion_length or math.inf):
            ((row,),) = self._play([group], [[EpisodeStart(turns=turns)]])
            if row.finished and len(row.turns) >= len(turns):
                return row
            if row.finished and not row.messages[-1].get("tool_calls"):
                self._note_unplayed("a turn before its last holds no call that the chat template's parser can read")
                return None
            most_calls = self.args.max_tool_calling_iterations
            if row.finished and most_calls is not None and len(row.turns) > most_calls:
                self._note_unplayed(f"it has more turns of calls than max_tool_calling_iterations ({most_calls})")
                return None
        self._note_too_long()
        return None

    def _note_unplayed(self, cause: str) -> None:
        self.log("solutions_unplayed", 1, total=True)
        self.explain_idle(f"no solution could be played to its end: {cause}")
        self.warn(
            f"a solution is not trained on, since {cause}. The metric {self.name}/solutions_unplayed counts them."
        )

    def drop_unless_rescued(self, group: Group) -> None:
        """In `edit_groups`: have a group that you return dropped after the last editor, unless one has changed it.

        It then counts in `groups_dropped`.
        """
        self._host.groups_to_drop.append((self.name, group))

    def rebalanced(self, groups: Sequence[Group], gain: float = 1.0) -> list[Group]:
        """The groups, weighted so that rows with another plugin's objective keep their say beside a loss of sequences.

        Call it in `shape_advantages` if your `objective` takes all rows and gives one loss for each. `gain` is that
        loss's gradient on one token's log-prob, for an advantage of 1. The other rows' tokens then get the same, and
        those rows that were added to the batch do not dilute yours.
        """
        rows, _ = flatten_groups(groups)
        if not any(row.objective for row in rows):
            return list(groups)
        added = sum(bool(row.objective) for group in groups if not group.drawn for row in group.rollouts)
        share = 1 / max(len(rows) - added, 1)
        lengths = [count_loss_tokens(row) for row in rows]
        scales = normalization_weights(
            self.args.loss_type, lengths, [range(len(rows))], self.args.max_completion_length
        )
        weighted = iter(
            row.replace(weight=row.weight * (gain * share / scale if row.objective else share * len(rows)))
            for row, scale in zip(rows, scales, strict=True)
        )
        return [group.with_rollouts([next(weighted) for _ in group.rollouts]) for group in groups]

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that the policy would read, chat template and all."""
        return self._services("tokenize").tokenize(prompt)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, without special ones, as in `Rollout.text`."""
        return self._services("decode").decode(ids)

    def token_spans(self, ids: Sequence[int], spans: Sequence[tuple[int, int]]) -> list[slice]:
        """For each (start, end) of characters in `decode(ids)`, the slice of the tokens that overlap it."""
        return token_spans(ids, spans, self.decode)

    def quote(self, text: str) -> str:
        """Text that is safe inside a prompt: where it spells a control token, such as an end of turn, that is split."""
        return self._services("quote").quote(text)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """Run the reward functions, against its group's dataset row, on each rollout with no rewards or advantage."""
        return self._services("score").score(groups)

    def logprobs(
        self,
        rollouts: Sequence[Rollout],
        temperature: float | None = None,
        *,
        model: str | None = None,
        contexts: Sequence[Sequence[int] | None] | None = None,
    ) -> list[LogProbs]:
        """The current policy's log-probs and entropy, or the log-probs of a `model` in the plugin's `Needs.models`.

        The policy's at the sampling temperature, the default, are kept for the batch, so two plugins pay only once.
        `contexts` has for each row the ids of another prompt to read its completion under, or None for its own.
        """
        services = self._services("logprobs")
        if contexts is not None:
            rollouts = [with_context(row, context) for row, context in zip(rollouts, contexts, strict=True)]
        if model is None:
            return services.logprobs(rollouts, temperature)
        return services.auxiliary_logprobs(self._host.model_key(self.name, model), rollouts, temperature)

    def divergences(self, rollouts: Sequence[Rollout], divergence: Divergence) -> list[tuple[float, ...]]:
        """For each token of each row, the divergence of the current policy from another model. 0 on tools' results."""
        key = self._host.model_key(self.name, divergence.model)
        return self._services("divergences").divergences(key, rollouts, divergence)

    def snapshot(self, model: str) -> None:
        """Make a `Snapshot` in the plugin's `Needs.models` the policy as it is now."""
        self._services("snapshot").snapshot(self._host.model_key(self.name, model))

    def further_step(self, groups: Sequence[Group], when: Literal["before", "after"] = "after") -> None:
        """Have one more optimiser step taken, on these groups, before the batch's first step or after its last.

        Call it while the batch is built, or in `end_step`, with `Needs.further_steps`. Rows without an advantage are
        scored if need be, and get the run's estimate. Of the other hooks, only `token_values`, `start_update` and the
        token hooks see them. A row without `behaviour_logps` takes those of the policy that sampled the batch.

        The step has the learning rate of the ordinary one beside it. The schedule, `run.step` and TRL's metrics
        do not count it; `<plugin>/further_steps` does.
        """
        self._services("further_step")
        self._host.queue_extra_step(self.name, groups, when)

    def stamped(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Copies with `logprobs` as their `behaviour_logps`. Store these: without them a replayed row's ratio is 1."""
        pairs = zip(rollouts, self.logprobs(rollouts), strict=True)
        return [rollout.replace(behaviour_logps=get_packed_field(result, "logps")) for rollout, result in pairs]

    def tokens(self, groups: Sequence[Group]) -> Tokens:
        """The rows of at least one group, with `logprobs`, as tensors without gradient. Both are numbered from 0."""
        from trl_ext.api.tensors import compute_tokens  # here, so that listing plugins need not load torch

        return compute_tokens(groups, self.logprobs, self._host.services.device)

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` on one rank, and give every rank its result. Use it for calls to the outside world."""
        return self._services("once").once(function)

    def _services(self, name: str) -> Services:
        self._refuse_on_micro_batch(f"run.{name}")
        if name in _COLLECTIVE:  # a failed rank would never join in
            self._host.services.sync_errors()
        return self._host.services

    def _refuse_on_micro_batch(self, name: str) -> None:
        if self._host.metrics.on_micro_batch:
            raise RuntimeError(f"{name} is not available on a micro-batch, which only one rank sees")
