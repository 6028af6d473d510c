"""Reads a text file as Unicode, or in the encoding that the user states. No encoding is guessed.

YAML as people mean it, within limits, and the command line's values as YAML.

The entries of `reward_funcs` as they are written: each a name, or `name: {argument: value}`.
"""

import json
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from trl_ext.errors import UsageError, check_each
from trl_ext.runs.folder import to_json_safe
from trl_ext.utils.redaction import redact_secrets

_CODE_FENCE = re.compile(r"[ \t]*```\w*(\n.*\n)```\s*", re.DOTALL)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path, encoding=None, cure="save it as UTF-8")


def decode_text(data: bytes, path: Path, encoding: str | None, cure: str) -> str:
    """Return the text, with every line ending as a newline. Without an `encoding`, it must be UTF-8, -16 or -32."""
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = _normalize_newlines(error.object[: error.start].decode(error.encoding, "replace")).count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: the text is not valid {encoding or error.encoding}. If only that line is damaged, "
            f"fix it. If the file has another encoding, {cure}."
        ) from None
    text = _normalize_newlines(text.removeprefix("\ufeff"))
    fenced = _CODE_FENCE.fullmatch(text)  # pasted from a chat or a page; the lines keep their numbers
    return fenced[1] if fenced else text


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


_MAX_YAML_VALUES, _MAX_YAML_DEPTH = 20_000, 32
_SCALAR_PATTERNS = {  # after YAML 1.2: `2e-4` is a number, while `off`, `007` and `1:30` are text
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)",
    "merge": r"<<",
}
_YAML_1_1_BOOLEAN = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")  # of YAML 1.1, which TRL reads


class CommandLineText(str):
    """A value from the command line. Only its key's type can say whether it is text or YAML."""


class _RecipeLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's way to start from none)

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth, self._extents = 0, dict[int, tuple[int, int]]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts each node's values and depth as they would be with every alias written out."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)  # type: ignore[no-untyped-call]
        self._depth += 1
        node = super().compose_node(parent, index) if self._depth <= _MAX_YAML_DEPTH else None
        self._depth -= 1
        if node is not None and not is_alias:
            items = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = [
                self._extents[id(part)] for item in items for part in (item if isinstance(item, tuple) else [item])
            ]
            self._extents[id(node)] = (
                1 + sum(size for size, _ in parts),
                1 + max((depth for _, depth in parts), default=0),
            )
        size, depth = self._extents.get(id(node), (0, _MAX_YAML_DEPTH + 1))  # an alias inside its own anchor has no end
        if size > _MAX_YAML_VALUES or depth > _MAX_YAML_DEPTH:
            limit = (
                f"has over {_MAX_YAML_VALUES:,} values"
                if size > _MAX_YAML_VALUES
                else f"nests over {_MAX_YAML_DEPTH} deep"
            )
            raise yaml.MarkedYAMLError(problem=f"with aliases written out, it {limit}. Simplify it", problem_mark=mark)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Options that go straight to a library have no declared type, so `no` means there what it does to TRL."""
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if str(key.value).endswith(("_kwargs", "_config", "deepspeed")):
                    _tag_yaml_1_1_booleans(value)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"the key {key.value!r} is repeated from line {lines[key.value]}. Keep one of them"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _tag_yaml_1_1_booleans(options: yaml.Node) -> None:
    if not isinstance(options, yaml.MappingNode):
        return
    for _, value in options.value:
        if isinstance(value, yaml.ScalarNode) and value.style is None and _YAML_1_1_BOOLEAN.fullmatch(value.value):
            value.tag = "tag:yaml.org,2002:bool"
        _tag_yaml_1_1_booleans(value)


for _tag, _pattern in _SCALAR_PATTERNS.items():
    _RecipeLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"^(?:{_pattern})$"), None)


def parse_override(value: Any, key: str) -> Any:
    """With any value from the command line read as YAML."""
    if isinstance(value, list):
        return [parse_override(item, key) for item in value]
    return parse_yaml(value, f"--{key}") if isinstance(value, CommandLineText) else value


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _RecipeLoader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "YAML allows no tab here. Use spaces" if "'\\t'" in str(error.problem) else error.problem
        hint = " The text holds a no-break space: type an ordinary one." if "\xa0" in text else ""
        raise UsageError(f"{source}{where}: {problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{source} is not a YAML file: {' '.join(str(error).split())}") from None


class RewardEntry(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


def parse_reward_entries(listed: Any) -> list[RewardEntry]:
    """`listed` is the value of `reward_funcs`, once the recipe's keys have been validated."""
    return check_each(_parse_reward_entry, listed or ())


def check_arguments_can_be_saved(entry: RewardEntry) -> None:
    """Refuse arguments that `run.json` would not keep as they were written."""
    for argument, value in entry.arguments.items():
        if to_json_safe(value) != value:
            raise UsageError(
                f"Reward {entry.name!r}: argument {argument!r} cannot be saved with the run. Use finite numbers, and "
                "put a mapping's keys in quotes."
            )


def _parse_reward_entry(spec: object) -> RewardEntry:
    entry = {spec: None} if isinstance(spec, str) else spec
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, arguments),) = entry.items()
        if isinstance(name, str) and isinstance(arguments, Mapping | None):
            return RewardEntry(name, arguments or {})
    raise UsageError(
        f"Cannot read the entry {redact_secrets(spec)!r} of reward_funcs. An entry is a name, or "
        "`name: {argument: value}` (in YAML, indent the arguments further than the name)."
    )
