"""What one cell of a dataset may hold: text, a chat, or a struct with fields. A table holds the last two as text.

Gives a dataset the columns `prompt`, `answer` and `solution`, from those that the recipe names.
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

_JSON_STRUCT_START, _PYTHON_STRUCT_START = (re.compile(rf"\s*(\[\s*)?\{{\s*{quote}") for quote in "\"'")
_VALID_MESSAGE_ROLE = re.compile(r"[a-z][a-z0-9_-]*")


def is_same_name(one: str, other: str) -> bool:
    """Column names match whatever their case and spacing."""
    return "_".join(one.casefold().split()) == "_".join(other.casefold().split())


def leads_to(column: str, name: str) -> bool:
    """Whether a name, which may be dotted, is that of a column or leads into it."""
    parts = name.split(".")
    return any(is_same_name(column, ".".join(parts[:end])) for end in range(1, len(parts) + 1))


def parse_struct(cell: Any, number: Callable[[str], Any] | None = str) -> Any:
    """The struct or list of structs that a text spells, as JSON or as pandas writes it. Any other cell is unchanged.

    As in any cell of a table, numbers stay as typed, unless `number` is None.
    """
    if not isinstance(cell, str):
        return cell
    try:
        if _JSON_STRUCT_START.match(cell):
            return json.loads(cell, parse_int=number, parse_float=number)
        if _PYTHON_STRUCT_START.match(cell):
            return json.loads(json.dumps(ast.literal_eval(cell.strip())), parse_int=number, parse_float=number)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # text that only starts like a struct
        pass
    return cell


def nesting_depth(cell: Any) -> int:
    """Count the levels of lists and structs in a cell, without recursion. A text or a number has none."""
    levels, values = 0, [cell]
    while nested := [value for value in values if isinstance(value, list | dict)]:
        levels += 1
        values = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    return levels


def parse_chat(cell: Any) -> Any:
    """The messages that a text spells. Any other cell is unchanged."""
    value = parse_struct(cell, number=None)
    return value if is_chat(value) else cell


def last_reply(chat: Sequence[Mapping[str, Any]]) -> str | None:
    """The text of the assistant's message that ends a chat, if one does."""
    return message_text({"content": None, **chat[-1]}) if chat[-1]["role"] == "assistant" else None


def find_path(name: str, row: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The column, and the fields within it, that a name stands for. A column of that very name comes first."""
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
    """What `row` holds at a result of `find_path`, or None."""
    value: Any = row
    for key in path:
        fields = parse_struct(value)
        if not isinstance(fields, Mapping):
            return None
        value = fields.get(key)
    return value


def dotted_names(row: Mapping[str, Any], levels: int = 8) -> Iterator[str]:
    """The name of each column, and of each field within one, down to so many `levels`."""
    for key, cell in row.items():
        yield key
        fields = parse_struct(cell)
        if isinstance(fields, dict) and levels > 1:
            yield from (f"{key}.{name}" for name in dotted_names(fields, levels - 1))


def find_prompt_problem(prompt: Any, first: Any, may_be_blank: bool = False) -> str | None:
    """What is wrong with a prompt, given the dataset's first one."""
    contents = [message.get("content") or "" for message in prompt] if is_chat(prompt) else [prompt]
    is_blank = all(isinstance(content, str) and not content.strip() for content in contents)
    if prompt is None or prompt == [] or (is_blank and not may_be_blank):
        return "is empty. Fill it in, or remove the row"
    if not isinstance(prompt, str) and not is_chat(prompt):
        return 'must be text, or a list of messages such as {"role": "user", "content": "..."}'
    if isinstance(prompt, str) != isinstance(first, str):
        return "differs in kind from the first row's. Use text in every row, or chat messages in every row"
    for message in prompt if is_chat(prompt) else ():
        if not _VALID_MESSAGE_ROLE.fullmatch(
            str(message["role"] or "")
        ):  # many chat templates would silently leave the message out
            return f"has a message with the role {message['role']!r}. Write it in plain lower case, as in 'user'"
        if message["role"] == "user" and message.get("content") is None and not may_be_blank:
            return "has a user's message without `content`. Fill it in, or remove the row"
    return None


Row = Mapping[str, Any]
ColumnPaths = dict[str, tuple[str, ...]]
"""For each of `prompt`, `answer` and `solution`, its column and the fields within that."""


_TEMPORARY_PREFIX = "trl_ext_new_"
_BUILT_IN_READERS = {
    "answer": {"exact_answer", "list_hits", "math_answer", "reflection_reward"},
    "solution": {"accuracy_reward", "get_cosine_scaled_reward", "reasoning_accuracy_reward"},
}
_ANSWER_FIELDS = ("ground_truth", "answer", "solution", "target", "text")  # the likeliest first
logger = logging.getLogger("trl_ext")


@dataclass(frozen=True)
class _StandardColumnMapper:
    """Makes a row's `prompt`, `answer` and `solution`, with `_TEMPORARY_PREFIX` before each name."""

    paths: ColumnPaths
    is_chat: bool
    from_chats: tuple[str, ...]
    """Those of `answer` and `solution` that are the last reply of a chat."""
    system_prompt: str | None
    drop_last_reply: bool | None
    makes_chats: bool
    keeps_solution_chat: bool
    """For plugins, which train on a solution's reasoning and calls too."""

    def __call__(self, row: Row) -> dict[str, Any]:
        result = {role: value_at(path, row) for role, path in self.paths.items()}
        kept = {}
        if self.keeps_solution_chat:
            kept[SOLUTION_CHAT] = json.dumps(parse_chat(result["solution"]), default=str)
        for role in self.from_chats:
            result[role] = _reply_text(result[role])
        prompt = self.given_prompt(row)
        if self.drops_reply(prompt):
            prompt = _without_reply(prompt)
        if self.makes_chats and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt is not None:
            prompt = _with_system_prompt(prompt, self.system_prompt)
        if "prompt" in self.made:
            result["prompt"] = prompt
        return kept | {_TEMPORARY_PREFIX + role: value for role, value in result.items()}

    @property
    def made(self) -> list[str]:
        """An environment's rows may have no prompt. They get one only to hold the system prompt."""
        return list(self.paths if self.system_prompt is None else dict.fromkeys(["prompt", *self.paths]))

    def given_prompt(self, row: Row) -> Any:
        if "prompt" not in self.paths:
            return ""
        prompt = value_at(self.paths["prompt"], row)
        return parse_chat(prompt) if self.is_chat else prompt

    def drops_reply(self, prompt: Any) -> bool:
        """Whether a prompt ends with a solution, and not with the first words of the policy's reply."""
        reply = last_reply(prompt) if is_chat(prompt) else None
        if reply is None:
            return False
        if self.drop_last_reply is not None:
            return self.drop_last_reply
        if unclosed_marker(reply):
            return False
        if self.paths["prompt"] == ("prompt",):  # where TRL's formats put a begun reply
            return bool(marked_answer(reply))
        return True


def standardize_columns(dataset: Any, extras: ExtraKeys, reward_names: Sequence[str]) -> Any:
    """The dataset with its roles filled in. Other columns stay as they are."""
    sample = list(islice(dataset, SAMPLE_ROWS))
    if not sample:
        raise UsageError("The dataset is empty. Check the split and any filter.")
    paths = locate_columns([*sample, _empty_row(dataset.features or {})], extras)
    given = value_at(paths["prompt"], sample[0]) if "prompt" in paths else ""
    prompt = parse_chat(given)
    if fault := find_prompt_problem(prompt, prompt, may_be_blank=bool(extras.environment_factory)):
        raise UsageError(f"In the dataset's first row, {extras.prompt_column!r} {fault}.")

    rewards = {re.sub(r"^trl(_ext)?\.rewards\.", "", name).lower().replace("-", "_") for name in reward_names}
    if extras.environment_factory:  # the user's own code, which gets the columns as they are
        rewards.add("environment_factory")
    _check_reference_answers(sample, paths, rewards)
    from_chats = tuple(role for role in _BUILT_IN_READERS if _is_read_from_chats(role, sample, paths, rewards, extras))
    needs_chats = extras.tools or extras.environment_factory or has_images(sample[0])
    makes_chats = bool(needs_chats) and "prompt" in paths and isinstance(prompt, str)
    keeps_chat = bool(extras.plugins) and "solution" in from_chats
    roles = _StandardColumnMapper(
        paths, is_chat(prompt), from_chats, extras.system_prompt, extras.drop_last_reply, makes_chats, keeps_chat
    )
    may_drop = roles.is_chat and _warn_of_trailing_replies(dataset, sample, roles)
    renames = any(path != (role,) for role, path in paths.items())
    if not (
        renames or may_drop or from_chats or makes_chats or prompt is not given or extras.system_prompt is not None
    ):
        return dataset

    if paths.get("solution", ("solution",))[0] != "solution" and "solution" in sample[0]:
        logger.warning(
            f"The dataset has a `solution` column, but solution_column puts {extras.solution_column!r} in its place."
        )
    return _apply_mapper(dataset, sample, roles)


def _apply_mapper(dataset: Any, sample: Sequence[Row], roles: _StandardColumnMapper) -> Any:
    """The new columns are made under other names, or the types of those that they replace would bind them."""
    options = {}
    starts_empty = any(_first_value(path, sample) is None for path in roles.paths.values())
    if starts_empty and isinstance(dataset, datasets.Dataset):
        options["writer_batch_size"] = len(dataset)  # the first batch decides a new column's type
    mapped = dataset.map(roles, **options).remove_columns([role for role in roles.made if role in sample[0]])
    return mapped.rename_columns({_TEMPORARY_PREFIX + role: role for role in roles.made})


def locate_columns(sample: Sequence[Row], extras: ExtraKeys, is_part: bool = False) -> ColumnPaths:
    """Where each role is. `answer` and `solution` may be absent unless the recipe names them, or from a mere part.

    With an environment, so may `prompt`.
    """
    wanted = {"prompt": extras.prompt_column, "answer": extras.answer_column, "solution": extras.solution_column}
    paths = {}
    for role, name in wanted.items():
        path = next(filter(None, (find_path(name, row) for row in sample)), None)
        if path is not None:
            paths[role] = path
        elif name == role == "prompt":
            require_columns("Training", [] if extras.environment_factory else [role], _all_dotted_names(sample))
        elif role == "prompt" or (name != role and not is_part):
            names = _all_dotted_names(sample)
            raise UsageError(
                f"{role}_column: {describe_unknown('column', name, names)} The dataset has {', '.join(map(repr, names))}."
            )
    return paths


def _empty_row(features: Any) -> Any:
    """An empty row with every declared field, since a struct may be missing from all of the first rows."""
    return {name: _empty_row(part) for name, part in features.items()} if isinstance(features, dict) else None


def _all_dotted_names(sample: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in sample for name in dotted_names(row)))


def _first_value(path: Sequence[str], sample: Sequence[Row]) -> Any:
    values = (value_at(path, row) for row in sample)
    return next((value for value in values if value not in (None, "", [])), None)


def _check_reference_answers(sample: Sequence[Row], paths: ColumnPaths, rewards: set[str]) -> None:
    """Name the field to use where the gold answer lies within a struct. A reward of the user's own may read one."""
    for role, readers in _BUILT_IN_READERS.items():
        if role in paths:
            _check_not_a_struct(role, paths[role], sample, is_graded=bool(rewards & readers) or not rewards)
        elif golds := [name for name in _all_dotted_names(sample) if name.endswith(".ground_truth")]:
            message = f"The dataset has no {role!r} column. Set `{role}_column: {golds[0]}`."
            if rewards & readers:
                raise UsageError(message)
            if role == "answer" and "solution" not in paths and not rewards & _BUILT_IN_READERS["solution"]:
                logger.warning(message)


def _check_not_a_struct(role: str, path: Sequence[str], sample: Sequence[Row], is_graded: bool) -> None:
    value, name = _first_value(path, sample), ".".join(path)
    fields = parse_struct(value)
    if not isinstance(fields, dict) or not fields:
        return
    if role == "solution" and isinstance(value, str) and decode_solution_turns(value):
        return
    names = list(dotted_names({name: fields}))[1:]
    likely = (found for field in _ANSWER_FIELDS for found in names if found.endswith(f".{field}"))
    best = next(likely, names[0])
    message = (
        f"{name!r} is not one {role}, but a struct of {', '.join(map(repr, fields))}. "
        f"Name a field, as in `{role}_column: {best}`."
    )
    may_be_the_text_to_write = isinstance(value, str) and not best.endswith(".ground_truth")
    if is_graded and not may_be_the_text_to_write:
        raise UsageError(message)
    logger.warning(f"{message} Ignore this if your rewards expect the whole struct.")


def _is_read_from_chats(
    role: str, sample: Sequence[Row], paths: ColumnPaths, rewards: set[str], extras: ExtraKeys
) -> bool:
    """Whether a role's column holds chats, whose last replies are wanted."""
    if role not in paths:
        return False
    value = _first_value(paths[role], sample)
    if _reply_text(value) is value:
        return False
    plugins_need_text = role == "solution" and bool(extras.plugins) and not is_chat(value)  # they read a chat
    if paths[role] == (role,) and rewards and not rewards & _BUILT_IN_READERS[role] and not plugins_need_text:
        return False  # the user's own reward gets the column as it is
    if all(_reply_text(value_at(paths[role], row)) is None for row in sample):
        raise UsageError(
            f"{'.'.join(paths[role])!r} holds chats that do not end with a reply of the assistant, so they give no "
            f"{role}. Set {role}_column to another column."
        )
    return True


def _reply_text(cell: Any) -> Any:
    """Of a chat, or of each in a list of chats. Any other cell is unchanged."""
    chat = parse_chat(cell)
    if is_chat(chat):
        return last_reply(chat)
    if not isinstance(cell, list):
        return cell
    if cell and all(is_chat(item) for item in cell):
        return [last_reply(item) for item in cell]
    return cell or None


def _warn_of_trailing_replies(dataset: Any, sample: Sequence[Row], roles: _StandardColumnMapper) -> bool:
    """Say what becomes of the replies that prompts end with, and return whether any may be dropped."""
    path, is_streamed = roles.paths["prompt"], not isinstance(dataset, datasets.Dataset)
    rows = sample if is_streamed else dataset.select_columns(path[0])
    dropped = kept = 0
    for number, prompt in enumerate(map(roles.given_prompt, rows), 1):
        if roles.drops_reply(prompt):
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
    if kept and roles.drop_last_reply is None:
        logger.warning(
            f"In {kept:,} of {total}, {name!r} ends with a message of the assistant, which stays in the prompt as a "
            "begun reply. If it is a solution, set `drop_last_reply: true`."
        )
    return dropped > 0 or is_streamed


def _without_reply(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without all that the assistant said, and its tools returned, since it was last spoken to."""
    end = len(chat)
    while end and chat[end - 1]["role"] in ("assistant", "tool"):
        end -= 1
    return chat[:end]


def _with_system_prompt(prompt: Any, system_prompt: str) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[0]["role"] == "system":
        return messages
    in_parts = isinstance(messages[0].get("content"), list)  # a column has one type
    content = [{"type": "text", "text": system_prompt}] if in_parts else system_prompt
    return [{"role": "system", "content": content}, *messages]
