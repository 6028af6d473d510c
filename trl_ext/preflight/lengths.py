"""Checks before a run that its prompts fit the model's context, and that its solutions fit `max_completion_length`.

To stay fast on a million rows, it tokenises only a sample. A text has no more tokens than bytes, so short prompts are
skipped. Of the other rows, the longest are tokenised, along with a random sample of the rest.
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
"""The most rows that are read from a stream, or from a dataset with a transform."""
_LONGEST_ROWS, _LONGEST_BYTES, _RANDOM_ROWS = 2000, 4_000_000, 500
"""The limits on the longest rows that are tokenised, in number and in bytes, and the size of the random sample."""
_TOKENS_PER_MESSAGE = 32
"""An upper bound on the tokens that a chat template adds around one message."""

TRAINING, HELD_OUT = "training", "held-out"
"""The names of the two sets of prompts, as messages show them."""


@dataclass(frozen=True)
class LengthReport:
    """The result of checking one set of prompts, or one column of solutions."""

    summary: str
    """A line for `trl-ext check`."""
    warning: str | None = None


def check_run_lengths(backend: Backend, encoder: CompletionEncoder, pipeline: Pipeline | None) -> None:
    """Check a trainer's prompts and solutions as training starts, and warn of those that do not fit.

    Raises:
        UsageError: If a prompt is so long that it would end the run.
    """
    generation = backend.generation
    checker = LengthChecker(
        backend.policy.model.config, generation.tokenize, encoder, backend.args, generation.vllm_max_length
    )
    train_set, reports = backend.trainer_info.train_dataset, []
    if not (generation.agent.rollout_func or generation.agent.environment):  # these build prompts at run time
        reports.append(checker.check_training_prompts(train_set, pipeline))
        for name, dataset in backend.trainer_info.eval_datasets.items():
            reports.append(checker.check_prompts(dataset, f"{HELD_OUT} {name}".strip()))
    for column, plugins in solution_columns(pipeline).items():
        reports.append(checker.check_solutions(train_set, column, plugins, generation.agent.can_replay_turns))
    for report in reports:
        if report.warning:
            backend.log.warn(report.warning)


@dataclass(frozen=True)
class LengthChecker:
    """Measures prompts and solutions with a model's config and tokenizer. It needs no weights."""

    config: Any
    tokenize: Callable[[Prompt], list[int]]
    """Returns the token ids of a prompt, as the policy reads them."""
    encoder: CompletionEncoder
    args: Any
    vllm_context: int | None = None
    """vLLM's maximum length, which is known only once vLLM runs."""

    @classmethod
    def from_policy(cls, policy: TokenizerOnlyTrainer) -> Self:
        return cls(policy.config, policy.tokenize, policy.encoder, policy.args)

    def check_training_prompts(self, dataset: Any, pipeline: Pipeline | None) -> LengthReport:
        """Check the training prompts. A prompt that the run is known never to sample is not an error."""
        if pipeline and prompt_selecting_plugins(pipeline):
            return self.check_prompts(dataset, TRAINING)
        size = len(dataset) if isinstance(dataset, Sized) else None
        return self.check_prompts(dataset, TRAINING, Schedule.from_args(self.args, size))

    def check_prompts(self, dataset: Any, set_name: str, schedule: Schedule | None = None) -> LengthReport:
        """Report how many prompts fill the context, and how many leave no room for a whole completion.

        Args:
            dataset: The prompts.
            set_name: The name of the set in messages, such as `TRAINING`.
            schedule: Says which rows the run will sample. Without it, any row may be sampled.

        Raises:
            UsageError: If a prompt that may be sampled fills a context whose limit is hard, and so would end the run.
        """
        title = f"{set_name.capitalize()} prompts"
        context = find_context_limit(self.config, self.args, self.vllm_context)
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
            sample = sample_first_rows(
                dataset, schedule.total_prompts if schedule and schedule.dataset_size is None else None
            )
        else:
            # A text has no more tokens than bytes, and the chat template adds at most the first prompt's length.
            sample = sample_rows_larger_than(dataset, sizes, room - len(self.prompt_ids(first, 0, set_name)))
        lengths = {i: len(self.prompt_ids(row, i, set_name)) for i, row in sample.rows.items() if not has_images(row)}
        filling_context = [i for i, length in lengths.items() if length >= context.tokens]
        lacking_room = [i for i, length in lengths.items() if length > room]

        def fraction(numbers: list[int]) -> str:
            return _format_fraction(
                sum(sample.weights[i] for i in numbers), sample.total, sample, f"{set_name} prompts"
            )

        def example(row: int) -> str:
            return f"Row {row:,} (counted from 0) has {lengths[row]:,} tokens in `prompt`"

        fatal = filling_context if context.is_hard else []
        if fatal and schedule:
            fatal = schedule.filter_sampled(fatal)
        if fatal:
            raise UsageError(
                f"For {fraction(filling_context)}, {context.description} is too short. {example(fatal[0])}, "
                f"which would end the run. Shorten or remove such rows, or {context.fix}."
            )
        if not lacking_room:
            measured = "all" if sample.is_complete else f"all {len(lengths):,} that were measured"
            return LengthReport(f"{title}: {measured} fit {context.description}, with room for a whole completion")
        summary = (
            f"{title}: {context.description} is too short for {fraction(filling_context)}, "
            f"and with a completion for {fraction(lacking_room)}"
        )
        if not filling_context:
            summary = f"{title}: with a completion, {context.description} is too short for {fraction(lacking_room)}"
        longest = max(lacking_room, key=lengths.__getitem__)
        return LengthReport(
            summary,
            self._describe_lack_of_room(context, fraction(lacking_room), example(longest), bool(filling_context)),
        )

    def _describe_lack_of_room(self, context: ContextLimit, fraction: str, example: str, is_full: bool) -> str:
        """Return the warning about prompts that leave too little room. `is_full` means that some fill the context."""
        limit = self.args.max_completion_length
        needed = f"max_completion_length ({limit:,})" if limit else "a completion"
        outcome = f"A completion that gets that far {context.overflow_effect}"
        if is_full and context.is_hard:
            outcome = "This run is too short to reach that row, but the row would end a longer run"
        fix = "Shorten or remove such rows" if is_full else "Lower max_completion_length, remove such rows"
        return (
            f"For {fraction}, {context.description} leaves no room for {needed}. {example}. {outcome}. "
            f"{fix}, or {context.fix}."
        )

    def check_solutions(
        self, dataset: Any, column: str, plugins: list[str], can_replay_turns: bool = True
    ) -> LengthReport:
        """Report how many solutions in `column` are longer than `max_completion_length`.

        Args:
            dataset: The training set.
            column: The column of solutions.
            plugins: The plugins that train on the column. Without any, a long solution is harmless and gets no warning.
            can_replay_turns: Whether the run can replay a solution of several turns through its tools.
        """
        title, limit = f"Solutions in {column!r}", self.args.max_completion_length
        if limit is None:
            return LengthReport(f"{title}: all fit, since max_completion_length is not set")
        sizes = row_byte_sizes(dataset, column)
        sample = sample_first_rows(dataset) if sizes is None else sample_rows_larger_than(dataset, sizes, 0)
        measured = []
        for i, row in sample.rows.items():
            prompt_ids = self.prompt_ids(row, i)
            group = Group(i, row, ())
            for text in read_solutions(group, column) if plugins else group.texts(column):
                try:
                    solution = group.prompt, prompt_ids, text
                    turns = (
                        self.encoder.encode_turns(*solution) if can_replay_turns else [self.encoder.encode(*solution)]
                    )
                except UsageError as error:
                    raise UsageError(f"In row {i:,} (counted from 0) of {column!r}: {error}") from None
                measured.append((sum(map(len, turns)), sample.weights[i]))
        if not measured:
            return LengthReport(f"{title}: none found")
        lengths = [length for length, _ in measured]
        span = f"{min(lengths):,} to {max(lengths):,} tokens"
        too_long = sum(weight for length, weight in measured if length > limit)
        if not too_long:
            which = "all" if sample.is_complete else f"all {len(lengths):,} that were measured"
            return LengthReport(f"{title}: {which} fit max_completion_length ({limit:,}), at {span}")
        fraction = _format_fraction(too_long, sum(weight for _, weight in measured), sample, "solutions")
        summary = f"{title}: max_completion_length ({limit:,}) is too short for {fraction}. Lengths: {span}"
        if not plugins:
            return LengthReport(summary)
        plugin_names = " and ".join(plugins)
        outcome = f"Those solutions are skipped by {plugin_names}"
        if min(lengths) > limit:
            none = "None" if sample.is_complete else f"None of the {len(lengths):,} that were measured"
            outcome = f"{none} fits, so {plugin_names} will have no solution to train on"
        return LengthReport(
            summary,
            f"max_completion_length ({limit:,}) is too short for {fraction} in {column!r}. {outcome}. "
            f"Raise max_completion_length: the longest found takes {max(lengths):,} tokens.",
        )

    def prompt_ids(self, row: Mapping[str, Any], number: int, set_name: str = TRAINING) -> list[int]:
        """Tokenise a row's prompt. `number` and `set_name` identify the row if the chat template rejects it."""
        try:
            return list(self.tokenize(prompt_with_images(row)))
        except jinja2.TemplateError as error:
            raise UsageError(
                f"The model's chat template refuses the prompt in row {number:,} of the {set_name} set "
                f"(counted from 0): {error}. Change its messages, system_prompt or chat_template_kwargs."
            ) from None


def solution_columns(pipeline: Pipeline | None) -> dict[str, list[str]]:
    """Return each column whose solutions are trained on as rollouts, with the plugins that train on it."""
    columns: dict[str, list[str]] = {}
    for name, needs in (pipeline.registry.needs if pipeline else {}).items():
        for column in needs.solutions:
            columns.setdefault(column, []).append(name)
    return columns


def prompt_selecting_plugins(pipeline: Pipeline) -> list[str]:
    """Return the plugins that change which prompts are sampled, or how many."""
    hooks = ("count_prompts", "filter_prompts", "select_prompts", "keep_group")
    return [name for name in pipeline.registry.plugins if any(name in pipeline.plugins_with(hook) for hook in hooks)]


# Choosing the rows to tokenise


@dataclass(frozen=True)
class RowSample:
    """The rows of a dataset that were chosen to be tokenised."""

    rows: dict[int, Mapping[str, Any]]
    """The rows, by their index in the dataset."""
    weights: dict[int, float]
    """For each row, the number of dataset rows that it represents."""
    total: int
    """The number of rows from which the sample was chosen."""
    covers_dataset: bool
    """Whether the sample was chosen from the whole dataset, and not only from its first rows."""

    @property
    def is_exact(self) -> bool:
        """Whether counts over the sample are exact, and not extrapolated."""
        return all(weight == 1 for weight in self.weights.values())

    @property
    def is_complete(self) -> bool:
        """Whether what holds for the sample is known to hold for the whole dataset."""
        return self.covers_dataset and self.is_exact


def sample_first_rows(dataset: Any, limit: int | None = None) -> RowSample:
    """Return the first rows of a dataset: at most `limit`, and never more than `_FIRST_ROWS`."""
    limit = min(limit or _FIRST_ROWS, _FIRST_ROWS)
    rows = dict(enumerate(islice(dataset, limit)))
    covers_dataset = len(rows) == len(dataset) if isinstance(dataset, Sized) else len(rows) < limit
    return RowSample(rows, dict.fromkeys(rows, 1.0), len(rows), covers_dataset)


def sample_rows_larger_than(dataset: Any, row_sizes: NDArray[np.float64], size: float) -> RowSample:
    """Sample the rows whose size exceeds `size`: the largest of them, and a random sample of the rest."""
    order = np.argsort(-row_sizes, kind="stable")[: np.count_nonzero(row_sizes > size)]
    affordable = int(np.count_nonzero(np.cumsum(row_sizes[order[:_LONGEST_ROWS]]) <= _LONGEST_BYTES))
    largest, rest = np.split(order, [max(affordable, 1)])
    sample = np.random.default_rng(0).permutation(rest)[:_RANDOM_ROWS]
    weights = dict.fromkeys(largest.tolist(), 1.0) | {row: len(rest) / len(sample) for row in sample.tolist()}
    return RowSample({row: dataset[row] for row in sorted(weights)}, weights, len(row_sizes), covers_dataset=True)


def sample_nonempty_rows(dataset: Any, row_sizes: NDArray[np.float64]) -> dict[int, Mapping[str, Any]]:
    """Return a random sample of the rows whose size is not 0, by index, in random order."""
    sample = np.random.default_rng(0).permutation(np.flatnonzero(row_sizes))[:_RANDOM_ROWS]
    return {row: dataset[row] for row in sample.tolist()}


def row_byte_sizes(dataset: Any, column: str) -> NDArray[np.float64] | None:
    """Return an upper bound on each row's tokens in `column`: its bytes, plus an allowance for each message.

    Returns None for a stream or a dataset with a transform, whose rows exist only once they are read.
    """
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return None
    stored = np.concatenate([_cell_bytes(chunk) for chunk in dataset.data.column(column).chunks])
    # This uses a private attribute, because the public methods read a shuffled or filtered dataset one row at a time.
    return stored if dataset._indices is None else stored[dataset._indices.column(0).to_numpy()]


def _cell_bytes(cells: Any) -> NDArray[np.float64]:
    """Return the size of each cell in an Arrow array, summed over nested lists and structs."""
    cell_type = cells.type
    if isinstance(cells, pa.ExtensionArray):
        return _cell_bytes(cells.storage)
    if pa.types.is_struct(cell_type):
        return sum(map(_cell_bytes, cells.flatten()), np.zeros(len(cells)))
    if pa.types.is_list(cell_type) or pa.types.is_large_list(cell_type) or pa.types.is_fixed_size_list(cell_type):
        cell_of_item = np.repeat(np.arange(len(cells)), pc.list_value_length(cells).fill_null(0).to_numpy())
        return np.bincount(cell_of_item, _cell_bytes(cells.flatten()) + _TOKENS_PER_MESSAGE, len(cells)).astype(
            np.float64
        )
    if not pa.types.is_binary(cell_type):  # an image in a message is binary
        cells = cells.cast(pa.large_string())
    return np.asarray(pc.binary_length(cells).fill_null(0), dtype=np.float64)


def _format_fraction(count: float, total: float, sample: RowSample, noun: str) -> str:
    """Format a count as "3 of 40 prompts (7.5%)", or as "about 7.5% of the prompts" if it is extrapolated."""
    percent = f"{100 * count / total:.3g}%"
    if not sample.is_exact:
        return f"about {percent} of the {noun}"
    return f"{count:,.0f} of {'' if sample.covers_dataset else 'the first '}{total:,.0f} {noun} ({percent})"
