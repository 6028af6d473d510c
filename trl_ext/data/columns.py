"""Gives a dataset the standard columns `prompt`, `answer` and `solution`, from the columns that the recipe names.

A cell holds text, a number, a chat (a list of messages), or a struct (a dict of fields). In a table such as a CSV file,
chats and structs are stored as text, and are parsed here. A recipe names a field within a struct with dots, as in
`reward_model.ground_truth`.
"""

import ast
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import datasets

from trl_ext.api.episodes import decode_solution_turns
from trl_ext.api.solutions import SOLUTION_CHAT
from trl_ext.api.types import is_chat
from trl_ext.errors import UsageError, describe_unknown, require_columns
from trl_ext.prompts import message_text
from trl_ext.recipe.schema import SAMPLE_ROWS, ExtraKeys
from trl_ext.rewards import marked_answer
from trl_ext.rewards.reasoning import unclosed_marker
from trl_ext.utils.images import has_images

logger = logging.getLogger("trl_ext")

_JSON_STRUCT_START, _PYTHON_STRUCT_START = (re.compile(rf"\s*(\[\s*)?\{{\s*{quote}") for quote in "\"'")
_VALID_MESSAGE_ROLE = re.compile(r"[a-z][a-z0-9_-]*")

Row = Mapping[str, Any]
ColumnPaths = dict[str, tuple[str, ...]]
"""For each standard column that was found, its source: the name of a column, followed by any fields within it."""

_TEMPORARY_PREFIX = "trl_ext_new_"
_BUILT_IN_READERS = {
    "answer": {"exact_answer", "list_hits", "math_answer", "reflection_reward"},
    "solution": {"accuracy_reward", "get_cosine_scaled_reward", "reasoning_accuracy_reward"},
}
"""The built-in rewards that read each of these columns."""
_ANSWER_FIELDS = ("ground_truth", "answer", "solution", "target", "text")  # the likeliest first


def standardize_columns(dataset: Any, extras: ExtraKeys, reward_names: Sequence[str]) -> Any:
    """Return the dataset with the standard columns filled in. Other columns are left as they are.

    Args:
        dataset: A `Dataset` or an `IterableDataset`.
        extras: The recipe's keys, which say where the columns are and how to treat prompts.
        reward_names: The names in `reward_funcs`. A column that only the user's own rewards read is not converted.
    """
    sample = list(islice(dataset, SAMPLE_ROWS))
    if not sample:
        raise UsageError("The dataset is empty. Check the split and any filter.")
    paths = locate_columns([*sample, _empty_row(dataset.features or {})], extras)
    given = value_at(paths["prompt"], sample[0]) if "prompt" in paths else ""
    prompt = parse_chat(given)
    if problem := find_prompt_problem(prompt, prompt, may_be_blank=bool(extras.environment_factory)):
        raise UsageError(f"In the dataset's first row, {extras.prompt_column!r} {problem}.")

    rewards = {re.sub(r"^trl(_ext)?\.rewards\.", "", name).lower().replace("-", "_") for name in reward_names}
    if extras.environment_factory:  # like a user's reward, it gets the columns unchanged
        rewards.add("environment_factory")
    _check_reference_answers(sample, paths, rewards)
    from_chats = tuple(name for name in _BUILT_IN_READERS if _is_read_from_chats(name, sample, paths, rewards, extras))
    needs_chats = extras.tools or extras.environment_factory or has_images(sample[0])
    makes_chats = bool(needs_chats) and "prompt" in paths and isinstance(prompt, str)
    keeps_chat = bool(extras.plugins) and "solution" in from_chats
    mapper = _StandardColumnMapper(
        paths, is_chat(prompt), from_chats, extras.system_prompt, extras.drop_last_reply, makes_chats, keeps_chat
    )
    may_drop = mapper.is_chat and _warn_of_trailing_replies(dataset, sample, mapper)
    renames = any(path != (name,) for name, path in paths.items())
    if not (
        renames or may_drop or from_chats or makes_chats or prompt is not given or extras.system_prompt is not None
    ):
        return dataset

    if paths.get("solution", ("solution",))[0] != "solution" and "solution" in sample[0]:
        logger.warning(
            f"The dataset has a `solution` column, but solution_column puts {extras.solution_column!r} in its place."
        )
    return _apply_mapper(dataset, sample, mapper)


def locate_columns(sample: Sequence[Row], extras: ExtraKeys, is_part: bool = False) -> ColumnPaths:
    """Find the source of each standard column in a sample of rows.

    `answer` and `solution` may be missing unless the recipe names a column for them. Even then they may be missing if
    `is_part` is true, which means that the rows are from one of several files. `prompt` may be missing if the recipe
    has an environment.
    """
    sources = {"prompt": extras.prompt_column, "answer": extras.answer_column, "solution": extras.solution_column}
    paths = {}
    for name, source in sources.items():
        path = next(filter(None, (find_path(source, row) for row in sample)), None)
        if path is not None:
            paths[name] = path
        elif source == name == "prompt":
            require_columns("Training", [] if extras.environment_factory else [name], _all_dotted_names(sample))
        elif name == "prompt" or (source != name and not is_part):
            names = _all_dotted_names(sample)
            raise UsageError(
                f"{name}_column: {describe_unknown('column', source, names)} "
                f"The dataset has {', '.join(map(repr, names))}."
            )
    return paths


@dataclass(frozen=True)
class _StandardColumnMapper:
    """The function for `Dataset.map` that builds a row's standard columns, under names with `_TEMPORARY_PREFIX`."""

    paths: ColumnPaths
    is_chat: bool
    """Whether the prompts are chats, or text that holds chats."""
    from_chats: tuple[str, ...]
    """Which of `answer` and `solution` hold chats, and are to be replaced by the chat's last reply."""
    system_prompt: str | None
    drop_last_reply: bool | None
    makes_chats: bool
    """Whether plain-text prompts become chats, which tools, environments and images require."""
    keeps_solution_chat: bool
    """Whether to keep the solution's whole chat in a further column. Plugins train on its reasoning and tool calls."""

    def __call__(self, row: Row) -> dict[str, Any]:
        result = {name: value_at(path, row) for name, path in self.paths.items()}
        further_columns = {}
        if self.keeps_solution_chat:
            further_columns[SOLUTION_CHAT] = json.dumps(parse_chat(result["solution"]), default=str)
        for name in self.from_chats:
            result[name] = _reply_text(result[name])
        prompt = self.original_prompt(row)
        if self.drops_reply(prompt):
            prompt = _without_reply(prompt)
        if self.makes_chats and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt is not None:
            prompt = _with_system_prompt(prompt, self.system_prompt)
        if "prompt" in self.built_columns:
            result["prompt"] = prompt
        return further_columns | {_TEMPORARY_PREFIX + name: value for name, value in result.items()}

    @property
    def built_columns(self) -> list[str]:
        """The standard columns that are built. Rows without a prompt get one only to hold a system prompt."""
        return list(self.paths if self.system_prompt is None else dict.fromkeys(["prompt", *self.paths]))

    def original_prompt(self, row: Row) -> Any:
        """Return the row's prompt before any change, or an empty string if the dataset has no prompts."""
        if "prompt" not in self.paths:
            return ""
        prompt = value_at(self.paths["prompt"], row)
        return parse_chat(prompt) if self.is_chat else prompt

    def drops_reply(self, prompt: Any) -> bool:
        """Return whether the prompt ends with an assistant's message that must be dropped, because it is a solution.

        The alternative is a prefill: the first words of a reply, which the policy continues. Unless `drop_last_reply`
        decides, a message is a prefill if it leaves its reasoning open, or if it is in the `prompt` column and marks no
        final answer.
        """
        reply = last_reply(prompt) if is_chat(prompt) else None
        if reply is None:
            return False
        if self.drop_last_reply is not None:
            return self.drop_last_reply
        if unclosed_marker(reply):
            return False
        if self.paths["prompt"] == ("prompt",):  # where TRL's dataset formats put a prefill
            return bool(marked_answer(reply))
        return True


def _apply_mapper(dataset: Any, sample: Sequence[Row], mapper: _StandardColumnMapper) -> Any:
    """Replace the standard columns with those that `mapper` builds.

    They are built under temporary names, since `Dataset.map` would force a column to keep its existing type.
    """
    options = {}
    starts_empty = any(_first_value(path, sample) is None for path in mapper.paths.values())
    if starts_empty and isinstance(dataset, datasets.Dataset):
        options["writer_batch_size"] = len(dataset)  # the first batch decides a new column's type
    mapped = dataset.map(mapper, **options).remove_columns([name for name in mapper.built_columns if name in sample[0]])
    return mapped.rename_columns({_TEMPORARY_PREFIX + name: name for name in mapper.built_columns})


def _empty_row(features: Any) -> Any:
    """Return a row of None with every declared field, since a struct may be null in all of the sampled rows."""
    return {name: _empty_row(part) for name, part in features.items()} if isinstance(features, dict) else None


def _all_dotted_names(sample: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in sample for name in dotted_names(row)))


def _first_value(path: Sequence[str], sample: Sequence[Row]) -> Any:
    """Return the first value at `path` that is not empty, or None."""
    values = (value_at(path, row) for row in sample)
    return next((value for value in values if value not in (None, "", [])), None)


# Checks and warnings


def find_prompt_problem(prompt: Any, first: Any, may_be_blank: bool = False) -> str | None:
    """Describe what is wrong with a prompt, or return None. The text continues a sentence that names the column.

    Args:
        prompt: The prompt to check.
        first: The dataset's first prompt. All prompts must be text if it is, and chats if it is not.
        may_be_blank: Whether the prompt may have no text, because an environment will supply it.
    """
    contents = [message.get("content") or "" for message in prompt] if is_chat(prompt) else [prompt]
    is_blank = all(isinstance(content, str) and not content.strip() for content in contents)
    if prompt is None or prompt == [] or (is_blank and not may_be_blank):
        return "is empty. Fill it in, or remove the row"
    if not isinstance(prompt, str) and not is_chat(prompt):
        return 'must be text, or a list of messages such as {"role": "user", "content": "..."}'
    if isinstance(prompt, str) != isinstance(first, str):
        return "differs in type from the first row's. Use text in every row, or chat messages in every row"
    for message in prompt if is_chat(prompt) else ():
        # Many chat templates would silently leave out a message with a role such as "User".
        if not _VALID_MESSAGE_ROLE.fullmatch(str(message["role"] or "")):
            return f"has a message with the role {message['role']!r}. Write it in plain lower case, as in 'user'"
        if message["role"] == "user" and message.get("content") is None and not may_be_blank:
            return "has a user's message without `content`. Fill it in, or remove the row"
    return None


def _check_reference_answers(sample: Sequence[Row], paths: ColumnPaths, rewards: set[str]) -> None:
    """Tell the user which field to name if the reference answer or solution seems to be inside a struct.

    That is an error if a built-in reward needs the column. Otherwise it is a warning, since the user's own reward may
    read the struct.
    """
    for name, readers in _BUILT_IN_READERS.items():
        if name in paths:
            _check_not_a_struct(name, paths[name], sample, is_required=bool(rewards & readers) or not rewards)
        elif candidates := [field for field in _all_dotted_names(sample) if field.endswith(".ground_truth")]:
            message = f"The dataset has no {name!r} column. Set `{name}_column: {candidates[0]}`."
            if rewards & readers:
                raise UsageError(message)
            if name == "answer" and "solution" not in paths and not rewards & _BUILT_IN_READERS["solution"]:
                logger.warning(message)


def _check_not_a_struct(name: str, path: Sequence[str], sample: Sequence[Row], is_required: bool) -> None:
    """Suggest a field if the standard column `name` would hold a struct. With `is_required` that is an error.

    Text that holds a struct gets only a warning, unless it has a `ground_truth` field: the policy may be meant to write
    that very text.
    """
    value, source = _first_value(path, sample), ".".join(path)
    fields = parse_struct(value)
    if not isinstance(fields, dict) or not fields:
        return
    if name == "solution" and isinstance(value, str) and decode_solution_turns(value):
        return
    names = list(dotted_names({source: fields}))[1:]
    likely = (found for field in _ANSWER_FIELDS for found in names if found.endswith(f".{field}"))
    best = next(likely, names[0])
    message = (
        f"{source!r} is not one {name}, but a struct of {', '.join(map(repr, fields))}. "
        f"Name a field, as in `{name}_column: {best}`."
    )
    may_be_the_text_to_write = isinstance(value, str) and not best.endswith(".ground_truth")
    if is_required and not may_be_the_text_to_write:
        raise UsageError(message)
    logger.warning(f"{message} Ignore this if your rewards expect the whole struct.")


def _warn_of_trailing_replies(dataset: Any, sample: Sequence[Row], mapper: _StandardColumnMapper) -> bool:
    """Warn of prompts that end with an assistant's message, and return whether any such message may be dropped."""
    path, is_streamed = mapper.paths["prompt"], not isinstance(dataset, datasets.Dataset)
    rows = sample if is_streamed else dataset.select_columns(path[0])
    dropped = kept = 0
    for number, prompt in enumerate(map(mapper.original_prompt, rows), 1):
        if mapper.drops_reply(prompt):
            if not _without_reply(prompt):
                raise UsageError(f"In row {number}, {'.'.join(path)!r} holds only a reply. Add the user's message.")
            dropped += 1
        elif is_chat(prompt) and last_reply(prompt) is not None:
            kept += 1
    name, total = ".".join(path), f"{'the first ' if is_streamed else ''}{len(rows):,} rows"
    if dropped:
        logger.warning(
            f"In {dropped:,} of {total}, {name!r} ends with the assistant's reply, which is dropped from the prompt. "
            f"`solution_column: {name}` makes it the solution, and `drop_last_reply: false` keeps it in the prompt."
        )
    if kept and mapper.drop_last_reply is None:
        logger.warning(
            f"In {kept:,} of {total}, {name!r} ends with a message of the assistant, which stays in the prompt as a "
            "prefill for the policy to continue. If it is a solution, set `drop_last_reply: true`."
        )
    return dropped > 0 or is_streamed


# Chats


def parse_chat(cell: Any) -> Any:
    """Parse text that holds a list of messages. Any other cell is returned unchanged."""
    value = parse_struct(cell, parse_number=None)
    return value if is_chat(value) else cell


def last_reply(chat: Sequence[Mapping[str, Any]]) -> str | None:
    """Return the text of a chat's last message if it is the assistant's, or else None."""
    return message_text({"content": None, **chat[-1]}) if chat[-1]["role"] == "assistant" else None


def _is_read_from_chats(
    name: str, sample: Sequence[Row], paths: ColumnPaths, rewards: set[str], extras: ExtraKeys
) -> bool:
    """Return whether the standard column `name` comes from chats that should be reduced to their last reply."""
    if name not in paths:
        return False
    value = _first_value(paths[name], sample)
    if _reply_text(value) is value:
        return False
    # Plugins can read a solution that is one chat, but not a chat stored as text, or a list of chats.
    plugins_need_text = name == "solution" and bool(extras.plugins) and not is_chat(value)
    if paths[name] == (name,) and rewards and not rewards & _BUILT_IN_READERS[name] and not plugins_need_text:
        return False  # the user's own reward gets the column as it is
    if all(_reply_text(value_at(paths[name], row)) is None for row in sample):
        raise UsageError(
            f"{'.'.join(paths[name])!r} holds chats that do not end with a reply of the assistant, so they give no "
            f"{name}. Set {name}_column to another column."
        )
    return True


def _reply_text(cell: Any) -> Any:
    """Return the last reply of a chat, or of each chat in a list. `[]` gives None; other cells are unchanged."""
    chat = parse_chat(cell)
    if is_chat(chat):
        return last_reply(chat)
    if not isinstance(cell, list):
        return cell
    if cell and all(is_chat(item) for item in cell):
        return [last_reply(item) for item in cell]
    return cell or None


def _without_reply(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the chat without the assistant's and the tools' messages at its end."""
    end = len(chat)
    while end and chat[end - 1]["role"] in ("assistant", "tool"):
        end -= 1
    return chat[:end]


def _with_system_prompt(prompt: Any, system_prompt: str) -> list[dict[str, Any]]:
    """Return the prompt as a chat that starts with a system message. An existing system message is kept."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[0]["role"] == "system":
        return messages
    in_parts = isinstance(messages[0].get("content"), list)  # all messages of a column must have one type
    content = [{"type": "text", "text": system_prompt}] if in_parts else system_prompt
    return [{"role": "system", "content": content}, *messages]


# Column names and structs


def is_same_name(one: str, other: str) -> bool:
    """Return whether two column names match, ignoring case and treating spaces as underscores."""
    return "_".join(one.casefold().split()) == "_".join(other.casefold().split())


def leads_to(column: str, name: str) -> bool:
    """Return whether the possibly dotted `name` refers to `column`, or to a field within it."""
    parts = name.split(".")
    return any(is_same_name(column, ".".join(parts[:end])) for end in range(1, len(parts) + 1))


def find_path(name: str, row: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return the column, and the fields within it, that a possibly dotted `name` refers to. None if `row` has none.

    A column whose own name matches, dots included, takes precedence over a field.
    """
    if name in row:
        return (name,)
    for key in row:
        if is_same_name(key, name):
            return (key,)
    for key, cell in row.items():
        parts = name.split(".", key.count(".") + 1)
        if len(parts) > 1 and is_same_name(key, ".".join(parts[:-1])):
            fields = parse_struct(cell)
            if isinstance(fields, dict) and (rest := find_path(parts[-1], fields)):
                return (key, *rest)
    return None


def value_at(path: Sequence[str], row: Mapping[str, Any]) -> Any:
    """Return the value in `row` at a path from `find_path`, or None if the row lacks it."""
    value: Any = row
    for key in path:
        fields = parse_struct(value)
        if not isinstance(fields, Mapping):
            return None
        value = fields.get(key)
    return value


def dotted_names(row: Mapping[str, Any], levels: int = 8) -> Iterator[str]:
    """Yield the name of each column, and the dotted name of each field within it, at most `levels` deep."""
    for key, cell in row.items():
        yield key
        fields = parse_struct(cell)
        if isinstance(fields, dict) and levels > 1:
            yield from (f"{key}.{name}" for name in dotted_names(fields, levels - 1))


def parse_struct(cell: Any, parse_number: Callable[[str], Any] | None = str) -> Any:
    """Parse text that holds a struct or a list of structs, as JSON or as the Python literal that pandas writes.

    Any other cell is returned unchanged. By default numbers stay text, as they do in every other cell of a table. Pass
    `parse_number=None` to get Python numbers.
    """
    if not isinstance(cell, str):
        return cell
    try:
        if _JSON_STRUCT_START.match(cell):
            return json.loads(cell, parse_int=parse_number, parse_float=parse_number)
        if _PYTHON_STRUCT_START.match(cell):
            return json.loads(
                json.dumps(ast.literal_eval(cell.strip())), parse_int=parse_number, parse_float=parse_number
            )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # text that only starts like a struct
        pass
    return cell


def nesting_depth(cell: Any) -> int:
    """Count the levels of lists and structs in a cell, without recursion. Text and numbers have depth 0."""
    levels, values = 0, [cell]
    while nested := [value for value in values if isinstance(value, list | dict)]:
        levels += 1
        values = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    return levels
