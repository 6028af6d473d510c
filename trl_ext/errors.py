"""The errors that trl-ext raises, and helpers that build their messages."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, TypeVar

from trl_ext.utils.redaction import is_secret_name
from trl_ext.utils.text import sanitise_text

T = TypeVar("T")
R = TypeVar("R")


class _SanitisedError(Exception):
    """An error that hides secrets and escapes control characters in its message, which may quote untrusted text."""

    def __str__(self) -> str:
        return sanitise_text(super().__str__())


class UsageError(_SanitisedError, ValueError):
    """The user's settings or data are wrong. The message gives the cause and the fix; commands exit with status 2."""


class PluginError(_SanitisedError, RuntimeError):
    """A plugin raised an error or returned an invalid result. The message names the plugin, the hook and the step."""


class ServerError(_SanitisedError, RuntimeError):
    """The vLLM server has died or hangs. Commands print the message, and exit with status 1."""


def mark_on_all_ranks(error: Exception) -> Exception:
    """Record on the error that every rank already knows of it, and return the error."""
    vars(error)["_on_all_ranks"] = True
    return error


def is_on_all_ranks(error: BaseException | None) -> bool:
    """Return whether `mark_on_all_ranks` was called on the error or on any of its causes."""
    return error is not None and ("_on_all_ranks" in vars(error) or is_on_all_ranks(error.__cause__))


def describe_unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Return a message that says `name` is not a known `kind`, and suggests the closest of the `known` names."""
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
    """Call `check` on each item, and return the results.

    Raises:
        UsageError: If any call raised one. It lists the problems of all the items, so the user can fix them at once.
    """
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
    """Convert a pydantic `ValidationError` to sentences, one for the first problem of each option.

    Args:
        error: The validation error.
        known: The valid option names, from which a fix for a misspelt name is suggested.
        kind: What to call an unknown name in the message.
    """
    problems: dict[object, str] = {}
    for detail in error.errors():
        problems.setdefault(detail["loc"][:1], _describe_option_error(detail, known, kind))
    return [text if text.endswith((".", "?")) else f"{text}." for text in problems.values()]


def _describe_option_error(detail: Any, known: Iterable[str], kind: str) -> str:
    """Describe one entry of a `ValidationError`. The option's value is omitted if it might be a secret."""
    if detail["type"] in ("extra_forbidden", "invalid_key") and len(detail["loc"]) == 1:
        return describe_unknown(kind, detail["loc"][0], known)
    reason: str = detail["msg"].removeprefix("Value error, ")
    if not detail["loc"]:
        return reason
    option, value = str(detail["loc"][0]), detail["input"]
    may_be_secret = isinstance(value, dict) or is_secret_name(option) or "key" in option or "url" in option
    given = "is missing" if detail["type"] == "missing" else "is not valid" if may_be_secret else f"is {value!r}"
    return f"option {option!r} {given}. {reason}"


def require_columns(needed_by: str, required: Iterable[str], present: Iterable[str]) -> None:
    """Raise `UsageError` if a required column is missing. `needed_by` is the subject of the message's sentence."""
    columns = list(present)
    for column in required:
        if column not in columns:
            fix = f"set `{column}_column`" if column in ("prompt", "answer", "solution") else "add it"
            raise UsageError(
                f"{needed_by} needs the column {column!r}, but the dataset has only {', '.join(map(repr, columns))}. "
                f"Rename a column, or {fix}."
            )
