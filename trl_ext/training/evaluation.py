"""Measures held-out accuracy and mean rewards, as the `eval_*` keys of a recipe or of the trainer specify."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError, field_validator
from tqdm.auto import trange

from trl_ext.errors import UsageError, describe_option_errors, describe_unknown
from trl_ext.pipeline.requirements import MEASURE_ONLY_ADVICE, describe_threshold_problem
from trl_ext.rewards.extraction import count_unscorable_as_wrong
from trl_ext.rollouts.scorer import RewardAggregator
from trl_ext.runs import statistics
from trl_ext.training.session import Session, sample_held_out_groups
from trl_ext.utils.text import print_table

_MAX_BREAKDOWN_VALUES = 100
"""The most distinct values that a column in `eval_by` may have."""


class EvaluationSettings(BaseModel):
    """The keys that control held-out evaluation. docs/comparing.md describes them."""

    eval_accuracy: bool = False
    eval_every: float | None = Field(None, gt=0, allow_inf_nan=False)
    eval_samples: int | None = Field(None, gt=0)
    eval_k: list[int] | None = None
    eval_temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    eval_by: list[str] | None = None
    eval_limit: int | None = Field(None, gt=0)
    eval_batch_size: int | None = Field(None, gt=0)
    correct_threshold: float = 1.0

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "EvaluationSettings":
        """Read the settings from a mapping, which may have other keys too. Raise a `UsageError` for a bad value."""
        try:
            return cls.model_validate(dict(keys))
        except ValidationError as error:
            raise UsageError("\n".join(describe_option_errors(error, cls.model_fields))) from None

    @field_validator("eval_k", "eval_by", mode="before")
    @classmethod
    def _accept_one_item(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @field_validator("eval_every")
    @classmethod
    def _check_interval(cls, value: float | None) -> float | None:
        if value and value > 1 and value % 1:
            raise ValueError("It must be a number of steps, or a fraction of the run below 1")
        return value

    @property
    def is_on(self) -> bool:
        return bool(self.eval_accuracy or self.eval_every)

    def check_has_rewards(self, has_rewards: bool) -> None:
        """Refuse to evaluate a run in which nothing says what is correct."""
        if self.is_on and not has_rewards:
            raise UsageError(
                "Held-out accuracy (eval_accuracy, eval_every, and so `trl-ext compare`) needs a reward that says "
                f"which completions are correct, and the run has none. Turn it off. {MEASURE_ONLY_ADVICE}"
            )


class _ScoredSample(NamedTuple):
    """The scores of one held-out completion: its correctness, its total reward, and the score of each reward."""

    correct: bool | None
    total: float | None
    scores: Mapping[str, float | None]


class Evaluation:
    """The evaluation of a model on a held-out set. The constructor rejects settings that cannot work.

    Args:
        settings: How to evaluate.
        args: The `GRPOConfig`.
        held_out: The held-out set. If it is None, as in an offline check, only the settings are checked.
        reward_arguments: The arguments that the recipe gives each reward, in order, with secrets redacted.
    """

    def __init__(
        self,
        settings: EvaluationSettings,
        args: Any,
        held_out: Any,
        reward_arguments: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.settings = settings
        self._batch_size = settings.eval_batch_size or args.generation_batch_size // args.world_size
        self._temperature = args.temperature if settings.eval_temperature is None else settings.eval_temperature
        self._samples = settings.eval_samples or statistics.default_eval_samples(is_greedy=not self._temperature)
        self._ks = settings.eval_k or statistics.default_eval_ks(self._samples)
        if not self._temperature and self._samples > 1:
            raise UsageError("At eval_temperature 0 all samples are the same. Set eval_samples to 1.")
        if not 1 <= min(self._ks) <= max(self._ks) <= self._samples:
            raise UsageError(f"Each eval_k must be from 1 to eval_samples ({self._samples}). Change one of the two.")
        if args.use_vllm and self._temperature != args.temperature:
            raise UsageError("With vLLM, held-out prompts are sampled at `temperature`. Remove eval_temperature.")
        self.rows = [] if held_out is None else list(itertools.islice(held_out, settings.eval_limit))
        self._columns = {name: self._column(name) for name in settings.eval_by or () if self.rows}
        self._reward_arguments = reward_arguments

    def __call__(self, session: Session) -> dict[str, Any]:
        """Evaluate the session's policy, and return the summary that a run folder stores. Every rank must call this."""
        prompts, aggregator = self._sample(session), session.aggregator
        reward, threshold = aggregator.correctness_reward, self.settings.correct_threshold
        scores = [sample.scores[reward] for samples in prompts for sample in samples]
        if problem := describe_threshold_problem(reward, scores, threshold):
            session.backend.log.warn_once("held-out threshold", f"The held-out accuracy may mean nothing. {problem}")
        pairs = zip(self.rows, prompts, strict=True)
        correctness = [count_unscorable_as_wrong(row, [sample.correct for sample in samples]) for row, samples in pairs]
        summary = statistics.summarise_accuracy(correctness, self._ks, self._columns)
        if not summary["overall"]["prompts"] and not session.backend.loop.step:
            raise UsageError("No held-out prompt has a reference answer. Check the `answer` column.")
        summary["unscorable_completions"] = scores.count(None) - summary["unscorable"] * self._samples
        summary |= {"temperature": self._temperature, "protocol": self._protocol(aggregator)}
        summary |= {"correctness_reward": reward, "correct_threshold": threshold}
        return summary | self._mean_rewards(prompts, [None not in row for row in correctness], aggregator)

    def _sample(self, session: Session) -> list[list[_ScoredSample]]:
        """Sample and score completions of each held-out prompt. Every rank gets all the results."""
        prompts_per_chunk = max(self._batch_size * session.backend.ranks.count // self._samples, 1)
        hide_progress = None if session.backend.ranks.index == 0 else True
        prompts = []
        for start in trange(0, len(self.rows), prompts_per_chunk, desc="held out", leave=False, disable=hide_progress):
            rows = self.rows[start : start + prompts_per_chunk]
            groups = sample_held_out_groups(
                session, rows, self._samples, self.settings.eval_temperature, self._batch_size, start
            )
            prompts += [
                [_ScoredSample(rollout.correct, rollout.reward, rollout.rewards) for rollout in group.rollouts]
                for group in groups
            ]
        return prompts

    def _mean_rewards(
        self, prompts: Sequence[Sequence[_ScoredSample]], counted: list[bool], aggregator: RewardAggregator
    ) -> dict[str, Any]:
        """Summarise the total reward and each reward function. `counted` marks the prompts that accuracy covers."""
        functions = {}
        for name, weight in aggregator.weights.items():
            scores: statistics.SampleScores = [[sample.scores[name] for sample in samples] for samples in prompts]
            if name == aggregator.correctness_reward:
                scores = statistics.fill_unscored(scores, counted)
            definition = {"weight": weight, "arguments": self._get_reward_arguments(name, aggregator)}
            functions[name] = statistics.summarise_reward(scores, self._columns) | definition
        totals = statistics.fill_unscored([[sample.total for sample in samples] for samples in prompts], counted)
        # If no sample was correct, the total's confidence interval must allow for what a correct one would add.
        correctness_summary, unseen_gain = functions[aggregator.correctness_reward], 0.0
        if correctness_summary["least"] == correctness_summary["most"] == 0:
            unseen_gain = max(aggregator.weights[aggregator.correctness_reward] * aggregator.threshold, 0.0)
        return {"reward": statistics.summarise_reward(totals, self._columns, unseen_gain), "rewards": functions}

    def _get_reward_arguments(self, reward: str, aggregator: RewardAggregator) -> Mapping[str, Any]:
        """Return the recipe's arguments for a reward. The rewards of environments come last, and have no arguments."""
        return dict(zip(aggregator.weights, self._reward_arguments, strict=False)).get(reward, {})

    def _column(self, name: str) -> list[Any]:
        """Return the values of a column in `eval_by`."""
        if name not in self.rows[0]:
            raise UsageError("eval_by: " + describe_unknown("column", name, self.rows[0]))
        values = [row[name] for row in self.rows]
        if (count := len(set(map(str, values)))) > _MAX_BREAKDOWN_VALUES:
            raise UsageError(
                f"eval_by: {name!r} has {count} values. Name a column with at most {_MAX_BREAKDOWN_VALUES}."
            )
        return values

    def _protocol(self, aggregator: RewardAggregator) -> str:
        """Return a digest of the tasks and of how they are judged. Accuracies are comparable if their digests match."""
        reward = aggregator.correctness_reward
        facts = [
            [_task_identity(row) for row in self.rows],
            [row.get("answer") for row in self.rows],
            reward,
            self.settings.correct_threshold,
            self._temperature,
        ]
        if arguments := self._get_reward_arguments(reward, aggregator):
            facts.append(json.dumps(arguments, sort_keys=True))
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]


def print_summary(summary: Mapping[str, Any]) -> None:
    """Print an evaluation's tables. Mean rewards are left out if every reward is binary, since pass@k covers that."""
    print_table(*statistics.accuracy_table(summary))
    if unscorable := summary.get("unscorable_completions"):
        print(f"The correctness reward could not score {unscorable:,} completions, which count as wrong.")
    if statistics.has_graded_reward(summary):
        print_table(*statistics.reward_table(summary))
        for note in statistics.reward_table_notes(summary):
            print(note)


def print_held_out_change(first: Mapping[str, Any], last: Mapping[str, Any]) -> None:
    """Print the last evaluation, and how pass@1 and any graded reward have changed since the first."""
    print_summary(last)
    before, after = (summary["overall"].get("pass@1", {"mean": 0})["mean"] for summary in (first, last))
    print(f"Held-out pass@1: {before:.3f} at step {first['step']}, {after:.3f} after training")
    start, end = (statistics.scored_rewards(summary).get(statistics.TOTAL_REWARD) for summary in (first, last))
    if start and end and any(map(statistics.has_graded_reward, (first, last))):
        before, after = start["overall"]["mean"], end["overall"]["mean"]
        places = statistics.decimal_places(before, after)
        print(f"Held-out mean reward: {before:.{places}f} at step {first['step']}, {after:.{places}f} after training")


def _task_identity(row: Mapping[str, Any]) -> Any:
    """Return the part of a row that identifies its task: the prompt, or of a chat only the last message.

    A row without a prompt describes an environment's task in its other columns.
    """
    if "prompt" not in row:
        return {name: cell for name, cell in row.items() if name not in ("image", "images")}
    return row["prompt"][-1:] if isinstance(row["prompt"], list) else row["prompt"]
