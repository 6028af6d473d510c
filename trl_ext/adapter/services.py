"""The services that the engine and the plugins call. Each shares its work out over the ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np

from trl_ext.adapter.comparing import Comparing
from trl_ext.adapter.decoding import text_of_ids
from trl_ext.adapter.drawing import Costs, Drawing
from trl_ext.adapter.forward import Forward
from trl_ext.adapter.log_probs import LogProbStore, written
from trl_ext.adapter.other_models import OtherModels
from trl_ext.adapter.playing import Playing
from trl_ext.adapter.protocol import Backend
from trl_ext.adapter.scores import Scorer
from trl_ext.adapter.scoring import Scoring
from trl_ext.adapter.writing import Writer
from trl_ext.engine.other_models import ModelTable
from trl_ext.episodes import Ids, Start
from trl_ext.fast.packing import Row
from trl_ext.models import Divergence
from trl_ext.quoting import quoted
from trl_ext.types import Group, LogProbs, Prompt, Request, Rollout

T = TypeVar("T")


class Services:
    """The model's side of `host.Services`. By default a rank handles as many rows at once as it draws for a batch."""

    def __init__(self, backend: Backend, forward: Forward, scorer: Scorer, rows_at_once: int | None = None) -> None:
        self._backend, self._forward, self.device = backend, forward, backend.device
        self.model_source: str = backend.policy.model.config.name_or_path
        self.reward_weights: Mapping[str, float] = scorer.weights
        self.correctness_reward, self.correct_threshold = scorer.correctness_reward, scorer.threshold
        generation = backend.generation
        rows_at_once = rows_at_once or backend.args.generation_batch_size // backend.ranks.count
        self.costs = Costs()
        self.writer = Writer(generation.processor, generation.stop_ids, generation.template_kwargs)
        self._scoring = Scoring(backend, scorer, rows_at_once)
        self.drawing = Drawing(backend, self._scoring, self.writer, forward.images, self.costs, rows_at_once)
        self._playing = Playing(backend, self.drawing, self._scoring, rows_at_once)
        self.others = OtherModels(backend, forward, ModelTable({}, backend.args))
        """The session puts the plugins' here."""
        self.start_batch(0)

    def start_batch(self, batch: int) -> None:
        """Forget all that was known of the previous policy. `batch` keys the sampler's draws and the rows' ids."""
        self.log_probs = LogProbStore(self._backend, self._forward, batch)
        self.drawing.start_batch(batch, self.log_probs)

    def draw(self, prompts: Sequence[Group], requests: Sequence[Sequence[Request]] | None) -> list[Group]:
        return self.drawing.draw(prompts, requests)

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        return self.drawing.generate(requests)

    def sample(self, groups: Sequence[Group], starts: Sequence[Sequence[Start]]) -> list[list[Rollout]]:
        return self._playing.sample(groups, starts)

    def turns_of(self, prompt: Prompt, solution: str) -> tuple[Ids, ...]:
        return self.writer.turns_of(prompt, self.tokenize(prompt), solution)

    def rollout_from_text(
        self, prompt: Prompt, text: str, finished: bool, prefix: Sequence[int], max_tokens: int | None
    ) -> Rollout:
        return self.drawing.write(prompt, text, finished, prefix, max_tokens)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        return self._scoring.score(groups)

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        return self.log_probs.of(rollouts, temperature)

    def logprobs_of(self, key: str, rollouts: Sequence[Rollout], temperature: float | None) -> list[LogProbs]:
        results = self.others.logps(key, [Row.of(rollout) for rollout in rollouts], temperature)
        pairs = zip(results, rollouts, strict=True)
        return [LogProbs(cast(Any, np.where(written(rollout), logps, 0)), ()) for logps, rollout in pairs]

    def divergences(self, key: str, rollouts: Sequence[Rollout], kind: Divergence) -> list[tuple[float, ...]]:
        rows, tokens = [Row.of(row) for row in rollouts], [np.flatnonzero(written(row)) for row in rollouts]
        results = Comparing(self._backend, self._forward, self.others).divergences(key, rows, tokens, kind)
        return [tuple(values.tolist()) for values in results]

    def snapshot(self, key: str) -> None:
        self.others.copies.snapshot(key)

    def logps_alone(self, rollouts: Sequence[Rollout]) -> list[LogProbs]:
        """As `logprobs`, for a reader of no entropy. A row for which vLLM's log-probs will do has none."""
        is_faithful = self._backend.generation.reports_policy_logps
        reported = [self.drawing.reported(row).logps if is_faithful else None for row in rollouts]
        return self.log_probs.of_or_reported(rollouts, reported)

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._backend.generation.tokenize(prompt)

    def vocabulary(self) -> Mapping[str, int]:
        return dict(self._backend.generation.tokenizer.get_vocab())

    def decode(self, ids: Sequence[int]) -> str:
        return text_of_ids(self._backend.generation.tokenizer, list(ids))

    def quote(self, text: str) -> str:
        return quoted(text, self._backend.generation.tokenizer)

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` on the first rank, and give every rank its result or its error."""
        with self.together():
            result = function() if self._backend.ranks.index == 0 else None
        return cast(T, self._backend.ranks.first(result))

    def agree(self) -> None:
        self._backend.ranks.agree()

    def together(self) -> AbstractContextManager[None]:
        return self._backend.ranks.together()
