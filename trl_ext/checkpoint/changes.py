"""Whether a plugin's options are those that a checkpoint was saved with.

A checkpoint holds each option's `repr`. Two texts may differ and mean the same: a set's order varies between processes,
and a later version of a plugin, or of a model in one of its options, may have gained or lost a field.
Secrets are neither saved nor compared, so a run may resume with another key.
"""

import ast
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from trl_ext.utils.redaction import HIDDEN, redact_secrets

_STRING_OR_OBJECT = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?P<object><(?:[^<>]|<[^<>]*>)*>)""")


def serialize_options(plugin: BaseModel) -> dict[str, str]:
    return {option: _text(value) for option, value in redact_secrets(dict(plugin)).items()}


def describe_option_changes(saved: Mapping[str, str], plugin: BaseModel) -> list[str]:
    """A phrase for each option that differs. A new option at its default does not, nor does one that is gone."""
    found = []
    for option, value in redact_secrets(dict(plugin)).items():
        now = f"and resumes with {option}={_text(value)}"
        if option not in saved:
            if not _is_default(plugin, option):
                found.append(f"was saved before it had the option {option}, {now}")
        elif not _means(_parsed(redact_secrets(saved[option])), value):
            # An older checkpoint has its secrets in the clear, and as text, in which not all of them can be found.
            before = f"another {option}" if HIDDEN in now else f"{option}={saved[option]}"
            found.append(f"was saved with {before}, {now}")
    return found


def _text(value: Any) -> str:
    return str(redact_secrets(re.sub(r" at 0x\w+", "", repr(value))))


def _parsed(text: str) -> ast.expr:
    """A `repr` as a tree, which is never run. What is not Python, such as `<function f>`, becomes a string."""
    quoted = _STRING_OR_OBJECT.sub(lambda match: repr(match[0]) if match["object"] else match[0], text)
    try:
        tree = ast.parse(quoted, mode="eval").body
    except (SyntaxError, ValueError):
        return ast.Constant(text)
    for node in reversed(list(ast.walk(tree))):  # the innermost first
        if isinstance(node, ast.Set):
            node.elts.sort(key=ast.dump)
    return tree


def _means(saved: ast.expr, value: Any) -> bool:
    """Whether a saved `repr` stands for this value."""
    now = _parsed(_text(value))
    if value is HIDDEN or ast.dump(saved) == ast.dump(now):
        return True
    if isinstance(saved, ast.Constant) and isinstance(now, ast.Constant):
        return bool(saved.value == now.value)  # 1 and 1.0
    if isinstance(saved, ast.List | ast.Tuple) and isinstance(value, list | tuple):
        return len(saved.elts) == len(value) and all(map(_means, saved.elts, value))
    if isinstance(saved, ast.Dict) and isinstance(value, dict):
        before = {ast.dump(key): item for key, item in zip(saved.keys, saved.values, strict=True) if key}
        after = {ast.dump(_parsed(_text(key))): item for key, item in value.items()}
        return before.keys() == after.keys() and all(_means(before[key], after[key]) for key in after)
    if isinstance(saved, ast.Call) and isinstance(now, ast.Call):
        return _means_record(saved, now, value)
    return False


def _means_record(saved: ast.Call, now: ast.Call, record: Any) -> bool:
    """`_means` for a pydantic model or a dataclass, which is written `Name(field=value, ...)`."""
    if not (isinstance(record, BaseModel) or dataclasses.is_dataclass(record)):
        return False
    if saved.args or now.args or ast.dump(saved.func) != ast.dump(now.func):
        return False
    before = {keyword.arg: keyword.value for keyword in saved.keywords}
    names = [keyword.arg for keyword in now.keywords if keyword.arg]
    if not all(hasattr(record, name) for name in names):  # it has a `repr` of its own
        return False
    return all(
        _means(before[name], getattr(record, name)) if name in before else _is_default(record, name) for name in names
    )


def _is_default(record: Any, name: str) -> bool:
    if isinstance(record, BaseModel):
        if name not in record.model_fields_set:
            return True
        field = type(record).model_fields.get(name)
        default = field.get_default(call_default_factory=True, validated_data=dict(record)) if field else None
    else:
        (declared,) = (field for field in dataclasses.fields(record) if field.name == name)
        default = declared.default_factory() if callable(declared.default_factory) else declared.default
    return _means(_parsed(_text(default)), getattr(record, name))
