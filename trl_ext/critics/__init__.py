"""Sources of written feedback on an attempt, for any plugin that needs it. docs/critics.md describes them.

A plugin declares an option of the type `AnyCritic`, calls its `check` in `setup`, and then its `critiques`, or
`revisions`.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny, ValidationError

from trl_ext.critics.base import Attempt, Critic
from trl_ext.critics.endpoint import EndpointCritic
from trl_ext.critics.local import FunctionCritic, ModelCritic, PolicyCritic, TemplateCritic
from trl_ext.critics.revising import REVISION, RevisionTemplate, revisions
from trl_ext.errors import first_fault, unknown
from trl_ext.importing import file_of

__all__ = [
    "REVISION",
    "AnyCritic",
    "Attempt",
    "Critic",
    "PolicyCritic",
    "RevisionTemplate",
    "TemplateCritic",
    "revisions",
]

_TYPES: dict[str, type[Critic]] = {
    "template": TemplateCritic,
    "policy": PolicyCritic,
    "model": ModelCritic,
    "function": FunctionCritic,
    "endpoint": EndpointCritic,
}


def _build(spec: object) -> object:
    if callable(spec) or (isinstance(spec, str) and file_of(spec)):
        spec = {"type": "function", "function": spec}
    spec = {"type": spec} if isinstance(spec, str) else spec
    if not isinstance(spec, Mapping):
        return spec
    options: dict[str, Any] = dict(spec)
    name = str(options.pop("type", ""))
    if name not in _TYPES:
        raise ValueError(unknown("critic `type`", name, _TYPES).rstrip("."))
    for option in options.keys() - _TYPES[name].model_fields.keys():
        raise ValueError(unknown(f"option of the {name} critic", option, _TYPES[name].model_fields).rstrip("."))
    try:
        return _TYPES[name](**options)
    except ValidationError as error:
        raise ValueError(first_fault(error)) from None


AnyCritic = Annotated[SerializeAsAny[Critic], BeforeValidator(_build)]
"""A Critic; a function or `file.py:function`; a type's name; or `{type: name, option: value, ...}`."""
