"""Critics write feedback on a rollout, or judge it. Any plugin can use one.

Declare an option of the type `AnyCritic`, and call its `check` in the plugin's `setup`. Then call `Critic.critiques`
for written feedback, `Critic.rulings` for parsed judgements, or `revisions` to have the policy try again.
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


def _build_critic(spec: object) -> object:
    """Build the critic that a recipe describes. Anything else, such as a `Critic`, is left for pydantic to check."""
    if callable(spec) or (isinstance(spec, str) and referenced_file(spec)):
        spec = {"type": "function", "function": spec}
    elif isinstance(spec, str):
        spec = {"type": spec}
    if not isinstance(spec, Mapping):
        return spec
    options: dict[str, Any] = dict(spec)
    name = str(options.pop("type", ""))
    catalogue = EntryPointCatalogue("critic", _TYPES)
    if name not in catalogue.names:
        raise ValueError(describe_unknown("critic `type`", name, catalogue.names).rstrip("."))
    critic_class = _load_critic_class(name, catalogue)
    try:
        return critic_class.model_validate(options)
    except ValidationError as error:
        raise ValueError(
            " ".join(describe_option_errors(error, critic_class.model_fields, f"option of the {name} critic"))
        ) from None


def _load_critic_class(name: str, catalogue: EntryPointCatalogue) -> type[Critic]:
    critic_class = catalogue.load(name)
    if not (isinstance(critic_class, type) and issubclass(critic_class, Critic)) or inspect.isabstract(critic_class):
        raise catalogue.make_error(name, "it must be a subclass of trl_ext.critics.Critic that implements `review`.")
    return critic_class


class _RecipeSchema:
    """Gives `AnyCritic` the JSON Schema of the forms that a recipe may use."""

    def __get_pydantic_json_schema__(self, _: object, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        catalogue = EntryPointCatalogue("critic", _TYPES)
        forms: list[dict[str, Any]] = [{"type": "string", "pattern": r"\.py:"}]
        for name in catalogue.names:
            with suppress(UsageError):
                schema = handler.resolve_ref_schema(
                    handler(_load_critic_class(name, catalogue).__pydantic_core_schema__)
                )
                properties = {"type": {"const": name}, **schema["properties"]}
                required = ["type", *schema.get("required", ())]
                forms.append({"const": name})
                forms.append(schema | {"properties": properties, "required": required})
        return {"anyOf": forms}


AnyCritic = Annotated[SerializeAsAny[Critic], BeforeValidator(_build_critic), _RecipeSchema()]
"""The type of a plugin option that holds a critic.

It accepts a `Critic`, a function or `file.py:function`, the name of a critic type, or `{type: name, option: value}`.
"""
