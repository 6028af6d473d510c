"""Tables and text for the terminal, without secrets. What goes into them stays text, never markup or control codes.

Keeps text that spells a tokenizer's control token, such as an end of turn, from becoming that token.

From places in a decoded text to the tokens that wrote them.
"""

import logging
import re
import sys
import traceback
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from trl_ext.utils.redaction import redact_secrets

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""All but the tab and the line feed, with the marks that reorder text, and halves of characters."""


def sanitise_text(text: str) -> str:
    """Without secrets, and with each control character written out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], redact_secrets(text))


def sanitise_log_record(record: logging.LogRecord) -> bool:
    """The filter of the package's logger. It lets every message pass."""
    record.msg, record.args = sanitise_text(record.getMessage()), None
    return True


def print_traceback(_: object, error: BaseException, __: object) -> None:
    """The commands' `sys.excepthook`. An error from a reward or a plugin may quote a completion, or a key."""
    print(sanitise_text("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box  # here, so that `import trl_ext` stays instant
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(sanitise_text(header), overflow="fold", no_wrap=i == 0) for i, header in enumerate(headers)]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(sanitise_text, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120 if len(headers) < 6 else 200
    console.print(table)


def escape_control_tokens(text: str, tokenizer: Any, markup: bool = False) -> str:
    """With a space after the first character of each control token that it spells.

    With `markup`, so are the added tokens that decoding keeps, such as `</tool_response>`.
    """
    for token in tokenizer.added_tokens_decoder.values():
        is_markup = markup and token.content.startswith(("<", "["))
        if (token.special or is_markup) and len(token.content) > 1:
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
    return text


def token_spans(
    ids: Sequence[int], spans: Sequence[tuple[int, int]], decode: Callable[[Sequence[int]], str]
) -> list[slice]:
    """For each (start, end) in `decode(ids)`, the tokens that overlap it.

    It decodes prefixes, since the text may be tokenised otherwise than the policy sampled it.
    """

    @cache
    def written(count: int) -> int:
        """The number of characters in the first `count` tokens, less one that is half written."""
        return len(decode(ids[:count]).rstrip("\ufffd"))

    counts, result = range(len(ids) + 1), []
    for start, end in spans:
        first = bisect_left(counts, start, key=written)
        if written(first) > start:  # the span starts within the token before
            first -= 1
        result.append(slice(first, bisect_left(counts, end, key=written)))
    return result
