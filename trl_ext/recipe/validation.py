"""Checks a recipe's keys, plugins and reward names together, so that one message names every problem.

The JSON Schema of a recipe, for editors. It knows keys, types and options; `trl-ext check` knows more.
"""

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
from trl_ext.pipeline.hooks import resolve_plugins
from trl_ext.recipe import launch, loader, reward_specs, schema


def validate_recipe(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Plugin]]:
    """Return the values as their keys' types, and the plugins by name."""
    checks: list[Callable[[], Any]] = [
        lambda: schema.validate_keys(values),
        lambda: resolve_plugins(schema.validate_key("plugins", values)),
        lambda: paths.requested_fast_paths(schema.validate_key("fast", values) or False),
        lambda: reward_specs.check_reward_names(schema.validate_key("reward_funcs", values)),
    ]
    converted, plugins, *_ = check_each(lambda check: check(), checks)
    return converted, plugins


JsonSchema = dict[str, Any]
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", dict: "object", type(None): "null"}
_FILE_NAME_PATTERN, _DOTTED_NAME_PATTERN = r"\.py:", r"\."


def build_json_schema() -> JsonSchema:
    fields = {f.name: f for section in schema.SECTIONS for f in dataclasses.fields(section) if f.init}
    keys = {key: {"description": "Passed to the launcher."} for key in sorted(launch.launcher_only_keys())}
    plugin, definitions = _plugin_entry_schema()
    switches = {"properties": dict.fromkeys(paths.FAST_PATH_NAMES, _type_schema(bool)), "additionalProperties": False}
    special = {
        "plugins": _one_or_more(plugin),
        "reward_funcs": _one_or_more(_reward_entry_schema()),
        "fast": {"anyOf": [_type_schema(bool), {"type": "object"} | switches]},
    }
    for key, field in fields.items():
        values = special.get(key) or _key_schema(key)
        keys[key] = values | {"description": " ".join(field.metadata.get("help", "").split())}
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
    declared = schema.declared_types()[key]
    if key in schema.CHOICES:
        switches = list(schema.BOOLEAN_WORDS) if bool in schema.union_members(declared) else []
        return {"enum": [*schema.CHOICES[key], *switches, *([None] if schema.takes_null(key) else [])]}
    return _type_schema(declared | None if schema.takes_null(key) else declared)


def _type_schema(declared: Any) -> JsonSchema:
    """As lenient as the recipe's reader."""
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
    return {"anyOf": [{"type": "array", "items": item}, item, {"type": "null"}]}


def _reward_entry_schema() -> JsonSchema:
    """An entry of `reward_funcs`. Only the arguments of built-in rewards are known without an import."""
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


def _named_entry_schema(options: JsonSchema, pattern: str) -> JsonSchema:
    """`name: {...}`, where the name is a key of `options`, or matches the pattern and takes any options."""
    return {
        "type": "object",
        "properties": options,
        "patternProperties": {pattern: {"type": ["object", "null"]}},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }


class _LenientSchemaGenerator(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchema:
        return {}  # such as a function, which a recipe names in text


def _plugin_entry_schema() -> tuple[JsonSchema, JsonSchema]:
    """An entry of `plugins`, and the definitions that it refers to. A broken plugin is left out."""
    known, options, definitions = hooks.installed_plugins(), JsonSchema(), JsonSchema()
    for name in known.names:
        try:
            with warnings.catch_warnings(action="ignore", category=PydanticJsonSchemaWarning):
                own = hooks.load_plugin_class(name, known).model_json_schema(
                    ref_template=f"#/$defs/{name}.{{model}}", schema_generator=_LenientSchemaGenerator
                )
        except Exception:  # another package's code, which `trl-ext plugins` reports
            continue
        definitions |= {f"{name}.{model}": part for model, part in own.pop("$defs", {}).items()}
        options[name] = own | {"type": ["object", "null"]}
    names = [{"const": name, "description": own.get("description", "")} for name, own in options.items()]
    return {
        "anyOf": [
            *names,
            {"type": "string", "pattern": _FILE_NAME_PATTERN},
            _named_entry_schema(options, _FILE_NAME_PATTERN),
        ]
    }, definitions
