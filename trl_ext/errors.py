"""The two kinds of error, and the wording that their messages share."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, TypeVar

from trl_ext.utils.redaction import is_secret_name
from trl_ext.utils.text import sanitise_text

T = TypeVar("T")
R = TypeVar("R")


class _Printable(Exception):
    """An error whose message may quote data, a completion, or a server's reply with a key in it."""

    def __str__(self) -> str:
        return sanitise_text(super().__str__())


class UsageError(_Printable, ValueError):
    """The user's input is at fault. The message names the cause and the cure; commands exit with status 2."""


class PluginError(_Printable, RuntimeError):
    """A plugin raised, or returned something invalid. The message names the plugin, the hook and the step."""


def mark_on_all_ranks(error: Exception) -> Exception:
    """Mark an error that every rank has heard of."""
    vars(error)["_on_all_ranks"] = True
    return error


def is_on_all_ranks(error: BaseException | None) -> bool:
    return error is not None and ("_on_all_ranks" in vars(error) or is_on_all_ranks(error.__cause__))


def describe_unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is not a known `kind`, and offer the nearest name that is."""
    choices = sorted(known)
    message = f"Unknown {kind} {name!r}."
    if not choices:
        return f"{message} There are none."
    if close := get_close_matches(str(name).lower(), choices, n=1):
        return f"{message} Did you mean {close[0]!r}?"
    if len(choices) <= 50:
        return f"{message} Choose from: {', '.join(choices)}."
    return f"{message} The nearest is {get_close_matches(str(name).lower(), choices, n=1, cutoff=0)[0]!r}."


def check_each(check: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return what `check` gives for each item. If it refuses any, raise one UsageError that names every problem."""
    results, errors = [], []
    for item in items:
        try:
            results.append(check(item))
        except UsageError as error:
            errors.append(error)
    if len(errors) > 1:
        raise UsageError("\n".join(dict.fromkeys(line for error in errors for line in str(error).splitlines())))
    if errors:
        raise errors[0]
    return results


def describe_option_errors(error: Any, known: Iterable[str], kind: str = "option") -> list[str]:
    """Describe all that pydantic found wrong with some options: the first problem of each option."""
    problems: dict[object, str] = {}
    for fault in error.errors():
        problems.setdefault(fault["loc"][:1], _describe(fault, known, kind))
    return [text if text.endswith((".", "?")) else f"{text}." for text in problems.values()]


def _describe(fault: Any, known: Iterable[str], kind: str) -> str:
    """A value that may hold a secret is not repeated."""
    if fault["type"] in ("extra_forbidden", "invalid_key") and len(fault["loc"]) == 1:
        return describe_unknown(kind, fault["loc"][0], known)
    reason: str = fault["msg"].removeprefix("Value error, ")
    if not fault["loc"]:
        return reason
    option, value = str(fault["loc"][0]), fault["input"]
    hidden = isinstance(value, dict) or is_secret_name(option) or "key" in option or "url" in option
    given = "is missing" if fault["type"] == "missing" else "is not valid" if hidden else f"is {value!r}"
    return f"option {option!r} {given}. {reason}"


def require_columns(user: str, wanted: Iterable[str], present: Iterable[str]) -> None:
    """Refuse a dataset that lacks a column which `user` reads."""
    columns = list(present)
    for column in wanted:
        if column not in columns:
            cure = f"set `{column}_column`" if column in ("prompt", "answer", "solution") else "add it"
            raise UsageError(
                f"{user} needs the column {column!r}, but the dataset has only {', '.join(map(repr, columns))}. "
                f"Rename a column, or {cure}."
            )
