"""Reads a text file in whichever encoding an editor or a spreadsheet saved it."""

import codecs
import re
from pathlib import Path

from trl_ext.errors import UsageError

_FENCED = re.compile(r"[ \t]*```\w*(\n.*\n)```\s*", re.DOTALL)
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path) -> str:
    """With every line ending as a newline."""
    try:
        data = path.read_bytes()
        text = _decode(data)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: the text is not valid {error.encoding}. Save it as UTF-8.") from None
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    fenced = _FENCED.fullmatch(text)  # pasted from a chat or a page; the lines keep their numbers
    return fenced[1] if fenced else text


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        if not data.decode(
            "utf-8", "ignore"
        ).isascii():  # UTF-8 with a damaged byte, which another reading would garble
            raise
        return data.decode("cp1252")
