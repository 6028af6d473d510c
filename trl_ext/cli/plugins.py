"""`trl-ext plugins`"""

import inspect
import json
from argparse import Namespace
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from trl_ext.engine import discovery
from trl_ext.engine.hooks import implemented_hooks
from trl_ext.errors import UsageError
from trl_ext.publishing import EntryPointCatalogue
from trl_ext.terminal import print_table


def run_plugins(options: Namespace) -> None:
    known = discovery.installed_plugins()
    if options.name:
        entries = [describe_plugin(known.normalise_name(options.name), known)]
    else:
        entries = [_describe_plugin_or_error(name, known) for name in known.names]
    if options.json:
        print(json.dumps(entries, indent=2, default=str))
    elif options.name:
        _print_plugin(entries[0])
    else:
        print_table(("plugin", "what it does", "options", "paper and source"), map(_plugin_table_row, entries))
        print("trl-ext plugins NAME explains a plugin's options, and where it departs from its paper.")


def describe_plugin(name: str, known: EntryPointCatalogue) -> dict[str, Any]:
    kind = discovery.load_plugin_class(name, known)
    return {
        "name": name,
        "summary": inspect.cleandoc(kind.__doc__ or "").partition("\n")[0],
        "paper": kind.paper,
        "sourcing": kind.sourcing,
        "departures": list(kind.departures),
        "hooks": implemented_hooks(kind),
        "options": {option: _describe_option(field) for option, field in kind.model_fields.items()},
    }


def _describe_plugin_or_error(name: str, known: EntryPointCatalogue) -> dict[str, Any]:
    try:
        return describe_plugin(name, known)
    except UsageError as error:  # one broken plugin must not hide the others
        return {"name": name, "error": str(error)}
    except Exception as error:  # such as from an option's default factory
        return {"name": name, "error": str(known.make_error(name, f"{type(error).__name__}: {error}"))}


def _describe_option(field: FieldInfo) -> dict[str, Any]:
    option = {"description": " ".join((field.description or "").split())}
    choices = {"choices": list(get_args(field.annotation))} if get_origin(field.annotation) is Literal else {}
    if field.is_required() or field.default_factory_takes_validated_data:
        return option | choices | ({} if field.is_required() else {"default": "(from other options)"})
    return option | choices | {"default": field.get_default(call_default_factory=True)}


def _format_default(option: dict[str, Any]) -> str:
    value = option.get("default", "(required)")
    return value if isinstance(value, str) and "\n" not in value else json.dumps(value, default=str)


def _plugin_table_row(entry: dict[str, Any]) -> tuple[str, ...]:
    if "error" in entry:
        return entry["name"], entry["error"], "", ""
    defaults = {name: _format_default(option) for name, option in entry["options"].items()}
    options = "".join(f"{name}: {text if len(text) < 24 else '...'}\n" for name, text in defaults.items())
    return entry["name"], entry["summary"], options, f"{entry['paper']}\n({entry['sourcing'] or 'source not stated'})\n"


def _print_plugin(entry: dict[str, Any]) -> None:
    print(f"{entry['name']}: {entry['summary']}")
    print(f"Paper:  {entry['paper']}\nSource: {entry['sourcing']}\nHooks:  {', '.join(entry['hooks'])}")
    rows = [
        (
            name,
            _format_default(option),
            option["description"]
            + (f" One of: {', '.join(map(str, option['choices']))}." if "choices" in option else ""),
        )
        for name, option in entry["options"].items()
    ]
    print_table(("option", "default", "meaning"), rows)
    if entry["departures"]:
        print("Departures from the paper:", *entry["departures"], sep="\n- ")
