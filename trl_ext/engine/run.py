"""A plugin's window on the training run."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from trl_ext.engine.block import flattened
from trl_ext.errors import UsageError, require_columns
from trl_ext.types import Group, LogProbs, Prompt, Request, Rollout, Tokens

if TYPE_CHECKING:
    import torch

    from trl_ext.engine.pipeline import Pipeline

T = TypeVar("T")


class Services(Protocol):
    """What the engine asks of a trainer. Every call is made on all ranks, and gives the same result on each."""

    device: torch.device
    reward_weights: dict[str, float]
    correctness_reward: str

    def draw(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None) -> list[Group]: ...
    def generate(self, requests: Sequence[Request]) -> list[Rollout]: ...
    def rollout_from_text(self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int]) -> Rollout: ...
    def tokenize(self, prompt: Prompt) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def quote(self, text: str) -> str: ...
    def score(self, groups: Sequence[Group]) -> list[Group]: ...
    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]: ...
    def once(self, function: Callable[[], T]) -> T: ...
    def agree(self) -> None: ...
    def together(self) -> AbstractContextManager[None]: ...


class Run:
    """Facts about the run, a place to report, and the services. Each plugin has its own."""

    name: str
    """The plugin's name in this run."""

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self.name = name
        self._pipeline = pipeline
        self._rng: tuple[tuple[int, int], np.random.Generator] | None = None
        self._warned: set[str] = set()

    # Facts

    @property
    def args(self) -> Any:
        """The run's `trl.GRPOConfig`. Read it; do not change it."""
        return self._pipeline.args

    @property
    def plugins(self) -> tuple[str, ...]:
        """The names of all the run's plugins, in recipe order."""
        return tuple(self._pipeline.plugins)

    @property
    def dataset(self) -> Any:
        """The training set, indexed by prompt id. It is None under `trl-ext check --offline`."""
        return self._pipeline.dataset

    @property
    def dataset_size(self) -> int:
        """The number of prompts. It is 0 for a streamed dataset, and under `trl-ext check --offline`."""
        return self._pipeline.size or 0

    @property
    def batch_prompts(self) -> int:
        """The prompts of one generation batch."""
        return self._pipeline.batch_prompts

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
        if not self._pipeline.size:
            return None
        args = self.args
        if args.max_steps <= 0:
            return float(args.num_train_epochs)
        batches: float = (
            args.max_steps * args.gradient_accumulation_steps / (args.steps_per_generation * args.num_iterations)
        )
        return math.ceil(batches) / (self._pipeline.size // self._pipeline.batch_prompts)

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
    def correctness_reward(self) -> str:
        """The key in `Rollout.rewards` of the score that decides `correct`. Not known in `setup`."""
        return self._pipeline.services.correctness_reward

    @property
    def reward_weights(self) -> Mapping[str, float]:
        """Each reward function's weight in the total. Not known in `setup`."""
        return self._pipeline.services.reward_weights

    @property
    def drawn(self) -> list[Group]:
        """Every group that has been drawn for this batch so far, unedited."""
        return list(self._pipeline.drawn)

    @property
    def step(self) -> int:
        """The optimiser steps that had been taken when the current batch was generated."""
        return self._pipeline.step

    @property
    def progress(self) -> float:
        """`step` as a share of the run's steps."""
        return self._pipeline.progress

    # Randomness: keyed by the seed, the plugin and the batch, so it is the same on all ranks and after a resume.

    @property
    def rng(self) -> np.random.Generator:
        """The plugin's own generator, for all but the token hooks."""
        self._refuse_on_micro_batch("run.rng")
        _, update = moment = self._pipeline.batches, self._pipeline.update
        if self._rng is None or self._rng[0] != moment:
            self._rng = moment, np.random.default_rng(self._key(0, update) if update else self._key())
        return self._rng[1]

    def noise(self, tokens: Tokens) -> torch.Tensor:
        """`(B, T)` uniform draws in [0, 1) that do not depend on how rows are cut into micro-batches."""
        from trl_ext.kernels import keyed_uniform  # here, so that listing plugins need not load torch

        return keyed_uniform(self._key(self._pipeline.iteration), tokens.rows, tokens.mask.shape[1])

    def _key(self, *more: int) -> int:
        parts = [self.args.seed % 2**32, zlib.crc32(self.name.encode()), self._pipeline.batches, *more]
        return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0])

    # Reporting

    def log(
        self, metric: str, value: float | torch.Tensor, *, total: bool = False, weight: float | torch.Tensor = 1.0
    ) -> None:
        """Log `<plugin>/<metric>`: the mean of the values given in a step, on any rank, or with `total` their sum.

        Give a micro-batch's mean over tokens their number as its `weight`, so that its size does not matter.
        """
        self._pipeline.ledger.record(self.name, metric, "sum" if total else "mean", value, weight)

    def count(self, effect: str, amount: float | torch.Tensor) -> None:
        """Count something that the plugin changed, such as "rows_added". Logged per step; totalled in the summary."""
        self._pipeline.ledger.record(self.name, effect, "effect", amount)

    def explain_idle(self, reason: str) -> None:
        """Give the reason that the summary shows if the plugin never counts an effect."""
        self._pipeline.ledger.idle_reasons[self.name] = reason

    def warn(self, message: str) -> None:
        """Warn the user, once for each message."""
        if message not in self._warned:
            self._pipeline.warn(f"{self.name}: {message}")
        self._warned.add(message)

    # Services: each shares its work out over the ranks.

    def draw(self, prompts: int | Sequence[int]) -> list[Group]:
        """Sample and score a group for each of these prompt ids, or for this many prompts not yet drawn.

        They count as the policy's own: they join `drawn`, and TRL's reward metrics. Ids pass no `filter_prompts`.
        """
        self._services("draw")
        return self._pipeline.draw(
            self._pipeline.select(int(prompts)) if isinstance(prompts, int | np.integer) else prompts
        )

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        """Sample one unscored completion for each request, in order, with the run's sampling settings.

        It takes any number, and batches them itself. It does not use a `rollout_func`. The tokens count in
        `<plugin>/generated_tokens` and in a run folder's costs, but not in TRL's `num_tokens`.
        """
        rollouts = self._services("generate").generate(requests)
        tokens = sum(len(r.completion_ids) - len(q.prefix) for r, q in zip(rollouts, requests, strict=True))
        self.log("generated_tokens", tokens, total=True)
        return [rollout.replace(origin=self.name) for rollout in rollouts]

    def sample(self, groups: Sequence[Group], count: int, prompts: Sequence[Prompt] | None = None) -> list[Group]:
        """For each group, a sibling of `count` new rollouts, scored. Unlike `draw`, it adds nothing to `drawn`.

        They are sampled under `prompts`, by default the groups' own. For a prompt that has no group yet, pass
        `run.group(prompt_id)`.
        """
        prompts = [group.prompt for group in groups] if prompts is None else prompts
        rows = self.generate([Request(prompt) for _, prompt in zip(groups, prompts, strict=True) for _ in range(count)])
        return self.score([group.sibling(rows[i * count : (i + 1) * count]) for i, group in enumerate(groups)])

    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool = True, prefix: Sequence[int] = ()
    ) -> Rollout:
        """An unscored rollout: `prefix`, then up to `max_completion_length` tokens of the text. `finished` ends it."""
        rollout = self._services("rollout_from_text").rollout_from_text(prompt, text, finished, prefix)
        return rollout.replace(origin=self.name)

    def solutions(self, group: Group, column: str, count: int) -> list[Rollout]:
        """Up to `count` of the texts in a column of the group's row, drawn without replacement, as unscored rollouts.

        A group that a plugin made has none.
        """
        texts = group.texts(column) if group.drawn else []
        return [
            self.rollout_from_text(group.prompt, texts[i]) for i in sorted(self.rng.permutation(len(texts))[:count])
        ]

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that the policy would read, chat template and all."""
        return self._services("tokenize").tokenize(prompt)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, without special ones, as in `Rollout.text`."""
        return self._services("decode").decode(ids)

    def quote(self, text: str) -> str:
        """Text that is safe inside a prompt: where it spells a control token, such as an end of turn, that is split."""
        return self._services("quote").quote(text)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """Run the reward functions, against its group's dataset row, on each rollout with no rewards or advantage."""
        return self._services("score").score(groups)

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None = None) -> list[LogProbs]:
        """The current policy's log-probs and entropy.

        At the sampling temperature, the default, they are kept for the batch, so two plugins pay only once.
        """
        return self._services("logprobs").logprobs(rollouts, temperature)

    def stamped(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Copies with `logprobs` as their `behaviour_logps`. Store these: without them a replayed row's ratio is 1."""
        pairs = zip(rollouts, self.logprobs(rollouts), strict=True)
        return [rollout.replace(behaviour_logps=result.logps) for rollout, result in pairs]

    def tokens(self, groups: Sequence[Group]) -> Tokens:
        """The rows of at least one group, with `logprobs`, as tensors without gradient. Both are numbered from 0."""
        from trl_ext.engine.token_hooks import as_tokens  # here, so that listing plugins need not load torch

        rollouts, indices = flattened(groups)
        old_logps = [rollout.behaviour_logps for rollout in rollouts]
        return as_tokens(rollouts, indices, self.logprobs(rollouts), old_logps, self._pipeline.services.device)

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` on one rank, and give every rank its result. Use it for calls to the outside world."""
        return self._services("once").once(function)

    def _services(self, name: str) -> Services:
        self._refuse_on_micro_batch(f"run.{name}")
        if name in ("draw", "generate", "logprobs", "once", "score"):  # a rank that has failed would never join in
            self._pipeline.services.agree()
        return self._pipeline.services

    def _refuse_on_micro_batch(self, name: str) -> None:
        if self._pipeline.ledger.on_micro_batch:
            raise RuntimeError(f"{name} is not available on a micro-batch, which only one rank sees")
