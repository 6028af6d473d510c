"""Reads a text file as Unicode, or in the encoding that the user states. No encoding is guessed."""

import json
import re
from pathlib import Path

from trl_ext.errors import UsageError

_CODE_FENCE = re.compile(r"[ \t]*```\w*(\n.*\n)```\s*", re.DOTALL)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path, encoding=None, cure="save it as UTF-8")


def decode_text(data: bytes, path: Path, encoding: str | None, cure: str) -> str:
    """Return the text, with every line ending as a newline. Without an `encoding`, it must be UTF-8, -16 or -32."""
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = _normalize_newlines(error.object[: error.start].decode(error.encoding, "replace")).count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: the text is not valid {encoding or error.encoding}. If only that line is damaged, "
            f"fix it. If the file has another encoding, {cure}."
        ) from None
    text = _normalize_newlines(text.removeprefix("\ufeff"))
    fenced = _CODE_FENCE.fullmatch(text)  # pasted from a chat or a page; the lines keep their numbers
    return fenced[1] if fenced else text


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
