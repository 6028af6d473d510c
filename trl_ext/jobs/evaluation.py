"""Held-out accuracy and mean rewards, as a recipe's `eval_*` keys ask for them."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tqdm.auto import trange

from trl_ext.errors import UsageError, describe_unknown
from trl_ext.pipeline.requirements import describe_threshold_problem
from trl_ext.recipe.schema import ExtraKeys
from trl_ext.rewards.extraction import count_unscorable_as_wrong
from trl_ext.rollouts.scorer import RewardAggregator
from trl_ext.runs import statistics
from trl_ext.training.session import Session, sample_held_out_groups
from trl_ext.utils.text import print_table

_MAX_BREAKDOWN_VALUES = 100


class _ScoredSample(NamedTuple):
    """What is kept of a held-out completion."""

    correct: bool | None
    total: float | None
    scores: Mapping[str, float | None]


class Evaluation:
    """Building one refuses what cannot work. Without `held_out` it checks only the settings.

    `arguments` are those that a recipe gives its rewards, in order and without secrets.
    """

    def __init__(
        self, extras: ExtraKeys, args: Any, held_out: Any, arguments: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        self._extras, self._at_once = extras, extras.eval_batch_size or args.generation_batch_size // args.world_size
        self._temperature = args.temperature if extras.eval_temperature is None else extras.eval_temperature
        self._samples = extras.eval_samples or statistics.default_eval_samples(is_greedy=not self._temperature)
        self._ks = extras.eval_k or statistics.default_eval_ks(self._samples)
        if not self._temperature and self._samples > 1:
            raise UsageError("At eval_temperature 0 all samples are the same. Set eval_samples to 1.")
        if not 1 <= min(self._ks) <= max(self._ks) <= self._samples:
            raise UsageError(f"Each eval_k must be from 1 to eval_samples ({self._samples}). Change one of the two.")
        if args.use_vllm and self._temperature != args.temperature:
            raise UsageError("With vLLM, held-out prompts are sampled at `temperature`. Remove eval_temperature.")
        self._rows = [] if held_out is None else list(itertools.islice(held_out, extras.eval_limit))
        self._columns = {name: self._column(name) for name in extras.eval_by or () if self._rows}
        self._arguments = arguments

    def __call__(self, session: Session) -> dict[str, Any]:
        prompts, scorer = self._sample(session), session.aggregator
        reward, threshold = scorer.correctness_reward, self._extras.correct_threshold
        scores = [sample.scores[reward] for samples in prompts for sample in samples]
        if fault := describe_threshold_problem(reward, scores, threshold):
            session.backend.log.warn_once("held-out threshold", f"The held-out accuracy may mean nothing. {fault}")
        pairs = zip(self._rows, prompts, strict=True)
        verdicts = [count_unscorable_as_wrong(row, [sample.correct for sample in samples]) for row, samples in pairs]
        summary = statistics.summarise_accuracy(verdicts, self._ks, self._columns)
        if not summary["overall"]["prompts"] and not session.backend.loop.step:
            raise UsageError("No held-out prompt has a reference answer. Check the `answer` column.")
        summary["unscorable_completions"] = scores.count(None) - summary["unscorable"] * self._samples
        summary |= {"temperature": self._temperature, "protocol": self._protocol(scorer)}
        summary |= {"correctness_reward": reward, "correct_threshold": threshold}
        return summary | self._mean_rewards(prompts, [None not in row for row in verdicts], scorer)

    def _sample(self, session: Session) -> list[list[_ScoredSample]]:
        """Each prompt's samples. Every rank gets all of them."""
        size = max(self._at_once * session.backend.ranks.count // self._samples, 1)
        hidden = None if session.backend.ranks.index == 0 else True
        prompts = []
        for start in trange(0, len(self._rows), size, desc="held out", leave=False, disable=hidden):
            rows = self._rows[start : start + size]
            groups = sample_held_out_groups(
                session, rows, self._samples, self._extras.eval_temperature, self._at_once, start
            )
            prompts += [
                [_ScoredSample(row.correct, row.reward, row.rewards) for row in group.rollouts] for group in groups
            ]
        return prompts

    def _mean_rewards(
        self, prompts: Sequence[Sequence[_ScoredSample]], counted: list[bool], scorer: RewardAggregator
    ) -> dict[str, Any]:
        """`counted` says which prompts count towards the accuracy."""
        functions = {}
        for name, weight in scorer.weights.items():
            scores: statistics.SampleScores = [[sample.scores[name] for sample in samples] for samples in prompts]
            if name == scorer.correctness_reward:
                scores = statistics.fill_unscored(scores, counted)
            terms = {"weight": weight, "arguments": self._arguments_of(name, scorer)}
            functions[name] = statistics.summarise_reward(scores, self._columns) | terms
        totals = statistics.fill_unscored([[sample.total for sample in samples] for samples in prompts], counted)
        decider, gain = functions[scorer.correctness_reward], 0.0
        if decider["least"] == decider["most"] == 0:
            gain = max(scorer.weights[scorer.correctness_reward] * scorer.threshold, 0.0)
        return {"reward": statistics.summarise_reward(totals, self._columns, gain), "rewards": functions}

    def _arguments_of(self, reward: str, scorer: RewardAggregator) -> Mapping[str, Any]:
        """An environment's own reward comes after those of the recipe, and has none."""
        return dict(zip(scorer.weights, self._arguments, strict=False)).get(reward, {})

    def _column(self, name: str) -> list[Any]:
        if name not in self._rows[0]:
            raise UsageError("eval_by: " + describe_unknown("column", name, self._rows[0]))
        values = [row[name] for row in self._rows]
        if (count := len(set(map(str, values)))) > _MAX_BREAKDOWN_VALUES:
            raise UsageError(
                f"eval_by: {name!r} has {count} values. Name a column with at most {_MAX_BREAKDOWN_VALUES}."
            )
        return values

    def _protocol(self, scorer: RewardAggregator) -> str:
        """Accuracies can be compared if this is the same."""
        reward = scorer.correctness_reward
        facts = [
            [_task_identity(row) for row in self._rows],
            [row.get("answer") for row in self._rows],
            reward,
            self._extras.correct_threshold,
            self._temperature,
        ]
        if arguments := self._arguments_of(reward, scorer):
            facts.append(json.dumps(arguments, sort_keys=True))
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]


def print_summary(summary: Mapping[str, Any]) -> None:
    """Print an evaluation's tables. pass@k says enough of rewards that are all verdicts."""
    print_table(*statistics.accuracy_table(summary))
    if unscorable := summary.get("unscorable_completions"):
        print(f"The correctness reward could not score {unscorable:,} completions, which count as wrong.")
    if statistics.has_graded_reward(summary):
        print_table(*statistics.reward_table(summary))
        for note in statistics.reward_table_notes(summary):
            print(note)


def _task_identity(row: Mapping[str, Any]) -> Any:
    """Without any system prompt. A row that has no prompt states an environment's task in its other columns."""
    if "prompt" not in row:
        return {name: cell for name, cell in row.items() if name not in ("image", "images")}
    return row["prompt"][-1:] if isinstance(row["prompt"], list) else row["prompt"]
