"""Chooses the rows of a dataset that are worth tokenising, so that measuring a million of them stays quick.

Measures, before a run starts, whether its prompts fit the model's context and its solutions the length limit.
"""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import datasets
import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trl_ext.api.solutions import read_solutions
from trl_ext.api.types import Group, Prompt
from trl_ext.backend.facade import Backend
from trl_ext.backend.tokenization import CompletionEncoder, ContextLimit, TokenizerOnlyTrainer, find_context_limit
from trl_ext.errors import UsageError
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.pipeline.prompt_sampler import Schedule
from trl_ext.utils.images import has_images, prompt_with_images

_FIRST_ROWS = 1000
"""The most that are read of a dataset whose rows are made on demand."""
_LONGEST_ROWS, _LONGEST_BYTES, _RANDOM_ROWS = 2000, 4_000_000, 500
_TOKENS_PER_MESSAGE = 32
"""More tokens than a chat template puts around one message."""


@dataclass(frozen=True)
class RowSample:
    rows: dict[int, Mapping[str, Any]]
    """By their numbers."""
    weights: dict[int, float]
    """How many rows of the dataset each stands for."""
    total: int
    """The rows that were chosen from."""
    covers_dataset: bool
    """Whether those are all of the dataset, and not only its first."""

    @property
    def is_exact(self) -> bool:
        return all(weight == 1 for weight in self.weights.values())


def row_byte_sizes(dataset: Any, column: str) -> NDArray[np.float64] | None:
    """For each row, its text's bytes and an allowance for each message. None if the rows are made on demand."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return None
    stored = np.concatenate([_cell_bytes(chunk) for chunk in dataset.data.column(column).chunks])
    # Read through its public methods, a shuffled or filtered dataset is gathered a row at a time.
    return stored if dataset._indices is None else stored[dataset._indices.column(0).to_numpy()]


def _cell_bytes(cells: Any) -> NDArray[np.float64]:
    kind = cells.type
    if isinstance(cells, pa.ExtensionArray):
        return _cell_bytes(cells.storage)
    if pa.types.is_struct(kind):
        return sum(map(_cell_bytes, cells.flatten()), np.zeros(len(cells)))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        owners = np.repeat(np.arange(len(cells)), pc.list_value_length(cells).fill_null(0).to_numpy())
        return np.bincount(owners, _cell_bytes(cells.flatten()) + _TOKENS_PER_MESSAGE, len(cells)).astype(np.float64)
    if not pa.types.is_binary(kind):  # as an image in a message is
        cells = cells.cast(pa.large_string())
    return np.asarray(pc.binary_length(cells).fill_null(0), dtype=np.float64)


def sample_first_rows(dataset: Any, most: int | None = None) -> RowSample:
    most = min(most or _FIRST_ROWS, _FIRST_ROWS)
    rows = dict(enumerate(islice(dataset, most)))
    whole = len(rows) == len(dataset) if isinstance(dataset, Sized) else len(rows) < most
    return RowSample(rows, dict.fromkeys(rows, 1.0), len(rows), whole)


def sample_rows_larger_than(dataset: Any, row_sizes: NDArray[np.float64], size: float) -> RowSample:
    """Of the rows above that size: the largest, and a random sample of any that are left."""
    order = np.argsort(-row_sizes, kind="stable")[: np.count_nonzero(row_sizes > size)]
    affordable = int(np.count_nonzero(np.cumsum(row_sizes[order[:_LONGEST_ROWS]]) <= _LONGEST_BYTES))
    largest, rest = np.split(order, [max(affordable, 1)])
    sample = np.random.default_rng(0).permutation(rest)[:_RANDOM_ROWS]
    weights = dict.fromkeys(largest.tolist(), 1.0) | {row: len(rest) / len(sample) for row in sample.tolist()}
    return RowSample({row: dataset[row] for row in sorted(weights)}, weights, len(row_sizes), covers_dataset=True)


def sample_nonempty_rows(dataset: Any, row_sizes: NDArray[np.float64]) -> dict[int, Mapping[str, Any]]:
    """Some of the rows that hold anything, by their numbers, in random order."""
    sample = np.random.default_rng(0).permutation(np.flatnonzero(row_sizes))[:_RANDOM_ROWS]
    return {row: dataset[row] for row in sample.tolist()}


TRAINING, HELD_OUT = "training", "held-out"


@dataclass(frozen=True)
class LengthReport:
    summary: str
    """A line for `trl-ext check`."""
    warning: str | None = None


def check_run_lengths(backend: Backend, writer: CompletionEncoder, pipeline: Pipeline | None) -> None:
    """Refuse prompts that would end the run, and warn of others, and of solutions, that do not fit."""
    generation = backend.generation
    ruler = LengthChecker(
        backend.policy.model.config, generation.tokenize, writer, backend.args, generation.vllm_max_length
    )
    train_set, findings = backend.trainer_info.train_dataset, []
    if not (generation.agent.rollout_func or generation.agent.environment):  # which make their own prompts
        findings.append(ruler.check_training_prompts(train_set, pipeline))
        for name, dataset in backend.trainer_info.eval_datasets.items():
            findings.append(ruler.check_prompts(dataset, f"{HELD_OUT} {name}".strip()))
    for column, plugins in solution_columns(pipeline).items():
        findings.append(ruler.check_solutions(train_set, column, plugins, generation.agent.can_replay_turns))
    for finding in findings:
        if finding.warning:
            backend.log.warn(finding.warning)


def solution_columns(pipeline: Pipeline | None) -> dict[str, list[str]]:
    """The columns whose texts are trained on as whole rows, each with the plugins that do so."""
    columns: dict[str, list[str]] = {}
    for name, needs in (pipeline.registry.needs if pipeline else {}).items():
        for column in needs.solutions:
            columns.setdefault(column, []).append(name)
    return columns


@dataclass(frozen=True)
class LengthChecker:
    """Measures with a model's configuration and tokenizer, and needs no weights."""

    config: Any
    tokenize: Callable[[Prompt], list[int]]
    """Gives the ids that the policy reads."""
    writer: CompletionEncoder
    args: Any
    vllm_context: int | None = None
    """Known once vLLM runs."""

    @classmethod
    def from_policy(cls, policy: TokenizerOnlyTrainer) -> Self:
        return cls(policy.config, policy.tokenize, policy.encoder, policy.args)

    def check_training_prompts(self, dataset: Any, pipeline: Pipeline | None) -> LengthReport:
        """A row that the run will never draw cannot end it, and so is not refused."""
        if pipeline and prompt_selecting_plugins(pipeline):
            return self.check_prompts(dataset, TRAINING)
        size = len(dataset) if isinstance(dataset, Sized) else None
        return self.check_prompts(dataset, TRAINING, Schedule.from_args(self.args, size))

    def check_prompts(self, dataset: Any, role: str, schedule: Schedule | None = None) -> LengthReport:
        """Raises UsageError if one would end the run. Without a `schedule`, any row may be drawn."""
        title, context = f"{role.capitalize()} prompts", find_context_limit(self.config, self.args, self.vllm_context)
        first: Mapping[str, Any] = next(iter(dataset), {})
        if "prompt" not in first:  # the set is empty, or a subclass makes the prompts
            return LengthReport(f"{title}: none found")
        if context is None:
            return LengthReport(f"{title}: the model states no limit to its context")
        if has_images(first):
            return LengthReport(f"{title}: not measured, since they hold images")
        limit = self.args.max_completion_length or 1
        room = context.tokens - limit
        sizes = row_byte_sizes(dataset, "prompt")
        if sizes is None:
            rows = sample_first_rows(
                dataset, schedule.total_prompts if schedule and schedule.dataset_size is None else None
            )
        else:  # a text has no more tokens than bytes, and the template no more than a whole prompt
            rows = sample_rows_larger_than(dataset, sizes, room - len(self.prompt_ids(first, 0, role)))
        lengths = {i: len(self.prompt_ids(row, i, role)) for i, row in rows.rows.items() if not has_images(row)}
        full = [i for i, length in lengths.items() if length >= context.tokens]
        tight = [i for i, length in lengths.items() if length > room]

        def share(numbers: list[int]) -> str:
            return _format_fraction(sum(rows.weights[i] for i in numbers), rows.total, rows, f"{role} prompts")

        def example(row: int) -> str:
            return f"Row {row:,} (counted from 0) has {lengths[row]:,} tokens in `prompt`"

        fatal = full if context.is_hard else []
        if fatal and schedule:
            fatal = schedule.filter_sampled(fatal)
        if fatal:
            raise UsageError(
                f"For {share(full)}, {context.description} is too short. {example(fatal[0])}, "
                f"which would end the run. Shorten or remove such rows, or {context.fix}."
            )
        if not tight:
            measured = "all" if rows.covers_dataset and rows.is_exact else f"all {len(lengths):,} that were measured"
            return LengthReport(f"{title}: {measured} fit {context.description}, with room for a whole completion")
        summary = (
            f"{title}: {context.description} is too short for {share(full)}, and with a completion for {share(tight)}"
        )
        if not full:
            summary = f"{title}: with a completion, {context.description} is too short for {share(tight)}"
        longest = max(tight, key=lengths.__getitem__)
        return LengthReport(summary, self._lack_of_room(context, share(tight), example(longest), bool(full)))

    def _lack_of_room(self, context: ContextLimit, share: str, example: str, is_full: bool) -> str:
        limit = self.args.max_completion_length
        needed = f"max_completion_length ({limit:,})" if limit else "a completion"
        outcome = f"A completion that gets that far {context.overflow_effect}"
        if is_full and context.is_hard:
            outcome = "This run is too short to draw that row, which would end a longer one"
        cure = "Shorten or remove such rows" if is_full else "Lower max_completion_length, remove such rows"
        return f"For {share}, {context.description} leaves no room for {needed}. {example}. {outcome}. {cure}, or {context.fix}."

    def check_solutions(self, dataset: Any, column: str, plugins: list[str], can_play: bool = True) -> LengthReport:
        """`plugins` are those that train on the column. Without any, a solution that is too long does no harm."""
        title, limit = f"Solutions in {column!r}", self.args.max_completion_length
        if limit is None:
            return LengthReport(f"{title}: all fit, since max_completion_length is not set")
        sizes = row_byte_sizes(dataset, column)
        rows = sample_first_rows(dataset) if sizes is None else sample_rows_larger_than(dataset, sizes, 0)
        measured = []
        for i, row in rows.rows.items():
            prompt_ids = self.prompt_ids(row, i)
            group = Group(i, row, ())
            for text in read_solutions(group, column) if plugins else group.texts(column):
                try:
                    given = group.prompt, prompt_ids, text
                    turns = self.writer.encode_turns(*given) if can_play else [self.writer.encode(*given)]
                except UsageError as error:
                    raise UsageError(f"In row {i:,} (counted from 0) of {column!r}: {error}") from None
                measured.append((sum(map(len, turns)), rows.weights[i]))
        if not measured:
            return LengthReport(f"{title}: none found")
        lengths = [length for length, _ in measured]
        span = f"{min(lengths):,} to {max(lengths):,} tokens"
        too_long = sum(weight for length, weight in measured if length > limit)
        if not too_long:
            which = "all" if rows.covers_dataset and rows.is_exact else f"all {len(lengths):,} that were measured"
            return LengthReport(f"{title}: {which} fit max_completion_length ({limit:,}), at {span}")
        share = _format_fraction(too_long, sum(weight for _, weight in measured), rows, "solutions")
        summary = f"{title}: max_completion_length ({limit:,}) is too short for {share}. Lengths: {span}"
        if not plugins:
            return LengthReport(summary)
        users = " and ".join(plugins)
        outcome = f"Those are skipped by {users}"
        if min(lengths) > limit:
            none = (
                "None" if rows.covers_dataset and rows.is_exact else f"None of the {len(lengths):,} that were measured"
            )
            outcome = f"{none} fits, so {users} will have no solution to train on"
        return LengthReport(
            summary,
            f"max_completion_length ({limit:,}) is too short for {share} in {column!r}. {outcome}. "
            f"Raise max_completion_length: the longest found takes {max(lengths):,} tokens.",
        )

    def prompt_ids(self, row: Mapping[str, Any], number: int, role: str = TRAINING) -> list[int]:
        try:
            return list(self.tokenize(prompt_with_images(row)))
        except jinja2.TemplateError as error:
            raise UsageError(
                f"The model's chat template refuses the prompt in row {number:,} of the {role} set (counted from 0): "
                f"{error}. Change its messages, system_prompt or chat_template_kwargs."
            ) from None


def prompt_selecting_plugins(pipeline: Pipeline) -> list[str]:
    """The plugins that change which prompts are drawn, or how many."""
    hooks = ("count_prompts", "filter_prompts", "select_prompts", "keep_group")
    return [name for name in pipeline.registry.plugins if any(name in pipeline.plugins_with(hook) for hook in hooks)]


def _format_fraction(count: float, total: float, rows: RowSample, things: str) -> str:
    """As in "3 of 40 prompts (7.5%)"."""
    percent = f"{100 * count / total:.3g}%"
    if not rows.is_exact:
        return f"about {percent} of the {things}"
    return f"{count:,.0f} of {'' if rows.covers_dataset else 'the first '}{total:,.0f} {things} ({percent})"
