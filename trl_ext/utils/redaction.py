"""Removes secrets from settings and messages. All that is saved, uploaded or printed goes through `redact_secrets`.

A secret is recognised in one of four ways: by the name of its setting, by its place in a URL or a header, by the prefix
of a well-known kind of key, or by being the value of a secret setting or environment variable of this process.
"""

import copy
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

HIDDEN = "<secret>"
"""Replaces a secret. If the setting were left out instead, its default would silently be used."""

_SECRET_NAME = re.compile(
    r"api_?key|credential|passw|passphrase|secret(?!ary)|(access|auth|api|hf|hub)_?(key|token)s?$"
    r"|(^|_)(auth|authorization|bearer|cookies?|jwt|pat|pwd|sig|signature|webhook|webhook_url|key|token)(_?\d+)?$"
    r"|(auth|token)_(header|value|string)$|^pass$|(db|proxy|smtp|user)_pass$"
)
_ORDINARY_NAME = re.compile(
    r"_(column|dir|env|field|file|length|name|path|type|var|variable)$"
    r"|(^|_)(answer|cache|column|completion|data|gold|group|id|image|input|label|metric|output|primary|prompt|question"
    r"|response|reward|score|solution|sort|state|target|text|truth)_key$"
    r"|(^|_)(begin|boi|bos|close|cls|end|eoi|eos|eot|first|image|last|mask|no|open|pad|per|sep|special|start|stop"
    r"|think|turn|unk|video|wait|yes)_token$|(function|tool|type)_signature$"
)
"""Exceptions to `_SECRET_NAME`: names that say where a secret is kept, or that mean a column or a vocabulary token."""
_ORDINARY_VALUE = re.compile(r"|<.*>|\[[A-Z_/]+\]|None|True|False|null|true|false|.*\$\{\w+\}.*")
"""Values that are not secrets: empty, a token such as `</think>`, a literal, or a reference to a variable."""
_AMBIGUOUS_NAME = re.compile(r"(?!.*(access|api|auth|hf|hub|pass|private|secret))[a-z_]+_(key|token)")
_SHORT_WORD = re.compile(r"[A-Z ]?[a-z_]{,8}|\W+")
"""Values that are not secrets under an `_AMBIGUOUS_NAME`, such as `positive_token`."""
_TABLE_OF_SECRETS = re.compile(r"(\w*_)?(auth|cookies|credentials|env|keys|secrets)")

_PATTERNS = (
    r"(?<=://)[^\s/:'\"]*:(?!\d+[/?])(?P<secret>[^\s'\",]{1,256})@",
    r"(?:(?<=http://)|(?<=https://))(?P<secret>[^\s/:?@'\"]+)@",
    r"\bBearer (?P<secret>(?=[\w.~+/=-]*[\d_A-Z])[\w.~+/=-]{6,})",
    r"\bAuthorization: \w+ (?P<secret>[\w.~+/=-]{6,})",
    r"\b(?P<secret>hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[a-z]_[A-Za-z0-9]{30,}|github_pat_\w{20,}|AKIA[A-Z0-9]{16})",
)
"""In order: a URL's password, a URL's lone user name (often a token), two kinds of header value, and well-known keys.
"""
_ASSIGNMENT = re.compile(
    r"""(?:(?P<query>[?&])?(?<![\w-])(?P<name>[\w-]+)=|(?:[{,] ?|['"]|^(?=\w+-))(?P<entry>[\w-]+)['"]?: ?"""
    r"""|(?<!\S)--(?P<flag>[\w-]+) (?!-))"""
    r"""(?=(?:'(?P<single>[^'\n]*)'|"(?P<double>[^"\n]*)"|(?P<bare>(?:(?!\$\{)[^\s'"&;,()<>\[\]{}]){4,2000})))"""
)
"""Matches `name=value` in a query or a connection string, `name: value` in a mapping or a header, and `--name value`.
"""
_MIN_SECRET_LENGTH = 8
_LIKE_A_WORD = re.compile(r"[a-z_]{,12}")
"""A secret that looks like a word, or is shorter than `_MIN_SECRET_LENGTH`, is not searched for in other text.

It is still hidden where its name or its place identifies it.
"""
_remembered: set[str] = set()


def redact_secrets(value: Any) -> Any:
    """Return a text, or nested settings, with `HIDDEN` in place of each secret. `value` is not modified."""
    return _redact_value(value, _get_known_secrets())


def remember_secrets(settings: Any) -> None:
    """Record the secrets in these settings, so that they are also hidden in later text, such as a server's error."""
    _remembered.update(_find_named_secrets(settings))


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether a setting or an environment variable with this name holds a secret."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _ORDINARY_NAME.search(words)


def _is_secret(name: object, value: Any) -> bool:
    """Return whether the whole of this named value is a secret.

    Most mappings are not, because their name may be that of a reward function or a plugin.
    """
    if isinstance(name, str) and isinstance(value, Mapping):
        return bool(value and _TABLE_OF_SECRETS.fullmatch(name) and (name == "env" or is_secret_name(name)))
    if not isinstance(name, str) or not is_secret_name(name):
        return False
    if isinstance(value, str) and _AMBIGUOUS_NAME.fullmatch(name) and _SHORT_WORD.fullmatch(value):
        return False
    if isinstance(value, list | tuple | set | frozenset):
        return any(_is_secret(name, item) for item in value)
    if isinstance(value, int):  # YAML reads a password of digits as a number; `token: 5` is an id
        return value >= 1000 and not name.lower().endswith("token")
    return isinstance(value, bytes) or (isinstance(value, str) and not _ORDINARY_VALUE.fullmatch(value))


def _get_fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the entries of a mapping, the fields of a dataclass or a pydantic model, or None for anything else."""
    if isinstance(value, Mapping):
        return value
    is_record = dataclasses.is_dataclass(type(value)) or hasattr(type(value), "model_fields_set")
    return getattr(value, "__dict__", None) if is_record else None


def _redact_value(value: Any, known: list[str]) -> Any:
    """Redact a value recursively. A value without secrets is returned as the same object, so it keeps its type."""
    if isinstance(value, str):
        text = _redact_text(value, known)
        return value if text == value else text
    if isinstance(value, list | tuple):
        items = [_redact_value(item, known) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else items if isinstance(value, list) else tuple(items)
    fields = _get_fields(value) or {}
    redacted = {name: HIDDEN if _is_secret(name, item) else _redact_value(item, known) for name, item in fields.items()}
    if all(redacted[name] is item for name, item in fields.items()):
        return value
    if isinstance(value, Mapping):
        return redacted
    record = copy.copy(value)
    vars(record).update(redacted)
    return record


def _redact_text(text: str, known: list[str]) -> str:
    """Replace the `known` secrets in a text, and whatever `_PATTERNS` and `_ASSIGNMENT` identify as secret."""
    if len(text) < _MIN_SECRET_LENGTH:
        return text
    for secret in known:
        text = text.replace(secret, HIDDEN)
    spans = [match.span("secret") for pattern in _PATTERNS for match in re.finditer(pattern, text)]
    for match in _ASSIGNMENT.finditer(text):
        name, kind = match["name"] or match["entry"] or match["flag"], match.lastgroup or ""
        is_prose = name.lower() == "key" and not match["query"]  # as in `sorted(key=len)` or {"key": "value"}
        if (match["query"] and name == "code") or (not is_prose and _is_secret(name, match[kind])):
            spans.append(match.span(kind))
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def _find_named_secrets(value: Any) -> Iterator[str]:
    """Yield every string in nested settings whose name marks it as a secret."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _find_named_secrets(item)
    for name, item in (_get_fields(value) or {}).items():
        if isinstance(item, str) and _is_secret(name, item):
            yield item.strip()
        yield from _find_named_secrets(item)


def _get_known_secrets() -> list[str]:
    """Return the remembered secrets and the values of secret environment variables.

    They are sorted longest first, because one may contain another. A variable that holds a path, such as PWD, is not a
    secret.
    """
    variables = [os.environ[name].strip() for name in os.environ if is_secret_name(name)]
    found = {*_remembered, *(text for text in variables if not os.path.isabs(text))}
    distinct = [text for text in found if len(text) >= _MIN_SECRET_LENGTH and not _LIKE_A_WORD.fullmatch(text)]
    return sorted(distinct, key=len, reverse=True)
