"""Sources of written feedback on an attempt, for any plugin that needs it.

A plugin declares an option of the type `AnyCritic`, calls its `check` in `setup`, and then its `critiques`, its
`rulings`, or `revisions`.
"""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, GetJsonSchemaHandler, SerializeAsAny, ValidationError

from trl_ext.critics.base import REVISION, Attempt, Critic, Review, RevisionTemplate, revisions
from trl_ext.critics.endpoint import EndpointCritic
from trl_ext.critics.local import FunctionCritic, InitialCritic, ModelCritic, PolicyCritic, TemplateCritic
from trl_ext.errors import UsageError, describe_option_errors, describe_unknown
from trl_ext.utils.imports import EntryPointCatalogue, referenced_file

__all__ = [
    "REVISION",
    "AnyCritic",
    "Attempt",
    "Critic",
    "PolicyCritic",
    "Review",
    "RevisionTemplate",
    "TemplateCritic",
    "revisions",
]

_TYPES: dict[str, type[Critic]] = {
    "template": TemplateCritic,
    "policy": PolicyCritic,
    "initial": InitialCritic,
    "model": ModelCritic,
    "function": FunctionCritic,
    "endpoint": EndpointCritic,
}


def _build(spec: object) -> object:
    """The critic that a recipe describes. Anything else, such as a `Critic`, is left for pydantic to check."""
    if callable(spec) or (isinstance(spec, str) and referenced_file(spec)):
        spec = {"type": "function", "function": spec}
    elif isinstance(spec, str):
        spec = {"type": spec}
    if not isinstance(spec, Mapping):
        return spec
    options: dict[str, Any] = dict(spec)
    name = str(options.pop("type", ""))
    known = EntryPointCatalogue("critic", _TYPES)
    if name not in known.names:
        raise ValueError(describe_unknown("critic `type`", name, known.names).rstrip("."))
    kind = _load(name, known)
    try:
        return kind.model_validate(options)
    except ValidationError as error:
        raise ValueError(
            " ".join(describe_option_errors(error, kind.model_fields, f"option of the {name} critic"))
        ) from None


def _load(name: str, known: EntryPointCatalogue) -> type[Critic]:
    kind = known.load(name)
    if not (isinstance(kind, type) and issubclass(kind, Critic)) or inspect.isabstract(kind):
        raise known.make_error(name, "it must be a subclass of trl_ext.critics.Critic that implements `review`.")
    return kind


class _AsWritten:
    """The JSON Schema of a critic as a recipe writes it."""

    def __get_pydantic_json_schema__(self, _: object, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        known = EntryPointCatalogue("critic", _TYPES)
        forms: list[dict[str, Any]] = [{"type": "string", "pattern": r"\.py:"}]
        for name in known.names:
            with suppress(UsageError):
                schema = handler.resolve_ref_schema(handler(_load(name, known).__pydantic_core_schema__))
                properties = {"type": {"const": name}, **schema["properties"]}
                required = ["type", *schema.get("required", ())]
                forms.append({"const": name})
                forms.append(schema | {"properties": properties, "required": required})
        return {"anyOf": forms}


AnyCritic = Annotated[SerializeAsAny[Critic], BeforeValidator(_build), _AsWritten()]
"""A Critic; a function or `file.py:function`; a type's name; or `{type: name, option: value, ...}`."""
