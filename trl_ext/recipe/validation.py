"""Validates a whole recipe, and builds the JSON Schema with which editors can validate one."""

import dataclasses
import enum
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, PydanticJsonSchemaWarning

from trl_ext.api.plugin import Plugin
from trl_ext.errors import check_each
from trl_ext.fast import paths
from trl_ext.pipeline import hooks
from trl_ext.recipe import launch, loader, reward_specs, schema

JsonSchema = dict[str, Any]
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", dict: "object", type(None): "null"}
_FILE_NAME_PATTERN, _DOTTED_NAME_PATTERN = r"\.py:", r"\."


def validate_recipe(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Plugin]]:
    """Check a recipe's keys, plugins, fast paths and reward names.

    Returns:
        The values, each converted to its key's type, and the plugins by name.

    Raises:
        UsageError: One error that lists every problem, so that the user can fix them all at once.
    """
    checks: list[Callable[[], Any]] = [
        lambda: schema.validate_keys(values),
        lambda: hooks.resolve_plugins(schema.validate_key("plugins", values)),
        lambda: paths.requested_fast_paths(schema.validate_key("fast", values) or False),
        lambda: reward_specs.check_reward_names(schema.validate_key("reward_funcs", values)),
    ]
    converted, plugins, *_ = check_each(lambda check: check(), checks)
    return converted, plugins


def build_json_schema() -> JsonSchema:
    """Return the JSON Schema of a recipe, with the options of the installed plugins.

    The schema covers keys, types and options. It accepts some recipes that `trl-ext check` rejects.
    """
    fields = {f.name: f for section in schema.SECTIONS for f in dataclasses.fields(section) if f.init}
    keys = {key: {"description": "Passed to the launcher."} for key in sorted(launch.launcher_only_keys())}
    plugin, definitions = _plugin_entry_schema()
    fast_path_flags = {
        "properties": dict.fromkeys(paths.FAST_PATH_NAMES, _type_schema(bool)),
        "additionalProperties": False,
    }
    special = {
        "plugins": _one_or_more(plugin),
        "reward_funcs": _one_or_more(_reward_entry_schema()),
        "fast": {"anyOf": [_type_schema(bool), {"type": "object"} | fast_path_flags]},
    }
    for key, field in fields.items():
        value_schema = special.get(key) or _key_schema(key)
        keys[key] = value_schema | {"description": " ".join(field.metadata.get("help", "").split())}
    extends: JsonSchema = {
        "type": "string",
        "examples": list(loader.shipped_recipes()),
        "description": "A recipe to start from.",
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "trl-ext recipe",
        "type": "object",
        "properties": {"extends": extends} | keys,
        "additionalProperties": False,
        "$defs": definitions,
    }


def _key_schema(key: str) -> JsonSchema:
    """Return the schema of one key's value."""
    declared = schema.declared_types()[key]
    if key in schema.CHOICES:
        boolean_words = list(schema.BOOLEAN_WORDS) if bool in schema.union_members(declared) else []
        return {"enum": [*schema.CHOICES[key], *boolean_words, *([None] if schema.takes_null(key) else [])]}
    return _type_schema(declared | None if schema.takes_null(key) else declared)


def _type_schema(declared: Any) -> JsonSchema:
    """Return the schema of a Python type. Like key validation, it takes a number for text and one item for a list."""
    if len(members := schema.union_members(declared)) > 1:
        return {"anyOf": [_type_schema(member) for member in members]}
    kind = typing.get_origin(declared) or declared
    if kind is list:
        return _one_or_more(_type_schema(next(iter(typing.get_args(declared)), Any)))
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return {"enum": [member.value for member in kind]}
    if kind is bool:
        return {"enum": [True, False, *schema.BOOLEAN_WORDS]}
    if kind is str:
        return {"type": ["string", "number"]}
    return {"type": _JSON_TYPES[kind]} if kind in _JSON_TYPES else {}


def _one_or_more(item: JsonSchema) -> JsonSchema:
    """Return a schema that accepts a list of `item`, a single `item`, or null."""
    return {"anyOf": [{"type": "array", "items": item}, item, {"type": "null"}]}


def _named_entry_schema(options: JsonSchema, pattern: str) -> JsonSchema:
    """Return the schema of `name: {...}`, for a name in `options` or, with any options, one that matches `pattern`."""
    return {
        "type": "object",
        "properties": options,
        "patternProperties": {pattern: {"type": ["object", "null"]}},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }


def _reward_entry_schema() -> JsonSchema:
    """Return the schema of an entry of `reward_funcs`.

    Only the arguments of built-in rewards are described, since any other reward would have to be imported.
    """
    names, any_arguments = reward_specs.reward_catalogue().names, {"type": ["object", "null"]}
    arguments: JsonSchema = dict.fromkeys(names, any_arguments)
    for name, types in reward_specs.built_in_arguments().items():
        properties = {argument: _type_schema(declared) for argument, declared in types.items()}
        arguments[name] = any_arguments | {"properties": properties, "additionalProperties": False}
    return {
        "anyOf": [
            {"enum": names},
            {"type": "string", "pattern": _DOTTED_NAME_PATTERN},
            _named_entry_schema(arguments, _DOTTED_NAME_PATTERN),
        ]
    }


def _plugin_entry_schema() -> tuple[JsonSchema, JsonSchema]:
    """Return the schema of an entry of `plugins`, and the definitions that it uses. Broken plugins are left out."""
    catalogue, options, definitions = hooks.installed_plugins(), JsonSchema(), JsonSchema()
    for name in catalogue.names:
        try:
            with warnings.catch_warnings(action="ignore", category=PydanticJsonSchemaWarning):
                plugin_schema = hooks.load_plugin_class(name, catalogue).model_json_schema(
                    ref_template=f"#/$defs/{name}.{{model}}", schema_generator=_LenientSchemaGenerator
                )
        except Exception:  # a plugin's code may raise anything; `trl-ext plugins` reports it
            continue
        definitions |= {f"{name}.{model}": part for model, part in plugin_schema.pop("$defs", {}).items()}
        options[name] = plugin_schema | {"type": ["object", "null"]}
    names = [
        {"const": name, "description": plugin_schema.get("description", "")} for name, plugin_schema in options.items()
    ]
    in_a_file = {"type": "string", "pattern": _FILE_NAME_PATTERN}
    return {"anyOf": [*names, in_a_file, _named_entry_schema(options, _FILE_NAME_PATTERN)]}, definitions


class _LenientSchemaGenerator(GenerateJsonSchema):
    """Accepts any value for an option whose type JSON Schema cannot express."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchema:
        return {}  # such as a function, which a recipe names in text
