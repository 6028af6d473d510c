"""Reads a text file in whichever encoding an editor or a spreadsheet saved it."""

import logging
import re
from pathlib import Path

from trl_ext.errors import UsageError

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-32-le")
_FENCED = re.compile(r"[ \t]*```\w*(\n.*\n)```\s*", re.DOTALL)
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]")
logger = logging.getLogger("trl_ext")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    return decoded(read_bytes(path), path, stated=None, cure="save it as UTF-8")


def decoded(data: bytes, path: Path, stated: str | None, cure: str) -> str:
    """The text, with every line ending as a newline. `stated` is the encoding of a file that is not Unicode."""
    import chardet

    candidates = (*_UNICODE, "cp1252", "cp1251")
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=candidates, compat_names=False)["encoding"]
    encoding = found if found in _UNICODE else (stated or found or "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: the text is not valid {encoding}. Mend that line, or {cure}.") from None
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if encoding not in _UNICODE and not stated:
        _name_the_guess(path, encoding, text, cure)
    fenced = _FENCED.fullmatch(text)  # pasted from a chat or a page; the lines keep their numbers
    return fenced[1] if fenced else text


def _name_the_guess(path: Path, encoding: str, text: str, cure: str) -> None:
    if first := _BEYOND_ASCII.search(text):
        line = text.count("\n", 0, first.start()) + 1
        start = max(text.rfind("\n", 0, first.start()) + 1, first.start() - 20)
        excerpt = text[start : first.end() + 30].partition("\n")[0]
        logger.warning(
            f"{path} is not valid UTF-8, and is read as {encoding.replace('cp', 'Windows-')} ({encoding}), which is a "
            f"guess. Line {line} then has {excerpt!r}. If that is wrong, {cure}."
        )
