"""Parses what users type: text files, YAML, values on the command line, and the entries of `reward_funcs`."""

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
_MAX_YAML_VALUES, _MAX_YAML_DEPTH = 20_000, 32
_SCALAR_PATTERNS = {  # as in YAML 1.2: `2e-4` is a number, while `off`, `007` and `1:30` are text
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)",
    "merge": r"<<",
}
_YAML_1_1_BOOLEAN = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")  # TRL reads YAML 1.1


# Text files


def read_bytes(path: Path) -> bytes:
    """Return the contents of a file, or raise a UsageError that says why it cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    """Return the text of a Unicode file, cleaned up as by `decode_text`."""
    return decode_text(read_bytes(path), path, encoding=None, fix="save it as UTF-8")


def decode_text(data: bytes, path: Path, encoding: str | None, fix: str) -> str:
    """Decode the contents of a file, normalise its line endings, and remove a Markdown code fence around it.

    Args:
        data: The contents of the file.
        path: The file, for the error message.
        encoding: The encoding that the user stated. If it is None, the data must be UTF-8, UTF-16 or UTF-32. No other
            encoding is guessed.
        fix: What to do if the file has another encoding. It ends the error message.
    """
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = _normalize_newlines(error.object[: error.start].decode(error.encoding, "replace")).count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: the text is not valid {encoding or error.encoding}. If only that line is damaged, "
            f"fix it. If the file has another encoding, {fix}."
        ) from None
    text = _normalize_newlines(text.removeprefix("\ufeff"))
    fenced = _CODE_FENCE.fullmatch(text)  # as pasted from a chat or a web page; line numbers are preserved
    return fenced[1] if fenced else text


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


# YAML


class CommandLineText(str):
    """An unparsed value from the command line. Only its key's type can tell whether it is plain text or YAML."""


class _RecipeLoader(yaml.SafeLoader):
    """A safe YAML loader that reads scalars as YAML 1.2 does, rejects repeated keys, and limits size and depth."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's way to start from none)

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._size_and_depth: dict[int, tuple[int, int]] = {}  # by the id of each finished node

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose a node, and reject it if it would be too large or too deep with every alias expanded."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)  # type: ignore[no-untyped-call]
        self._depth += 1
        node = super().compose_node(parent, index) if self._depth <= _MAX_YAML_DEPTH else None
        self._depth -= 1
        if node is not None and not is_alias:
            items = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = [
                self._size_and_depth[id(part)]
                for item in items
                for part in (item if isinstance(item, tuple) else [item])
            ]
            self._size_and_depth[id(node)] = (
                1 + sum(size for size, _ in parts),
                1 + max((depth for _, depth in parts), default=0),
            )
        # An alias inside its own anchor refers to an unfinished node, and would expand forever.
        size, depth = self._size_and_depth.get(id(node), (0, _MAX_YAML_DEPTH + 1))
        if size > _MAX_YAML_VALUES or depth > _MAX_YAML_DEPTH:
            limit = (
                f"has over {_MAX_YAML_VALUES:,} values"
                if size > _MAX_YAML_VALUES
                else f"nests over {_MAX_YAML_DEPTH} deep"
            )
            raise yaml.MarkedYAMLError(problem=f"with aliases written out, it {limit}. Simplify it", problem_mark=mark)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Construct the recipe, reading `yes`, `no`, `on` and `off` as booleans in options that go to another library.

        Those options have no declared type by which to convert them later, so they must mean what they mean to TRL.
        """
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if str(key.value).endswith(("_kwargs", "_config", "deepspeed")):
                    _tag_yaml_1_1_booleans(value)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Construct a mapping, and reject a repeated key. PyYAML would silently keep the last value."""
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"the key {key.value!r} is repeated from line {lines[key.value]}. Keep one of them"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _tag_yaml_1_1_booleans(options: yaml.Node) -> None:
    """Tag each unquoted `yes`, `no`, `on` or `off` in a mapping, or in the mappings within it, as a boolean."""
    if not isinstance(options, yaml.MappingNode):
        return
    for _, value in options.value:
        if isinstance(value, yaml.ScalarNode) and value.style is None and _YAML_1_1_BOOLEAN.fullmatch(value.value):
            value.tag = "tag:yaml.org,2002:bool"
        _tag_yaml_1_1_booleans(value)


for _tag, _pattern in _SCALAR_PATTERNS.items():
    _RecipeLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"^(?:{_pattern})$"), None)


def parse_override(value: Any, key: str) -> Any:
    """Parse `value` as YAML if it came from the command line, and likewise each item of a list.

    Any other value is returned unchanged. `key` is used only in the error message.
    """
    if isinstance(value, list):
        return [parse_override(item, key) for item in value]
    return parse_yaml(value, f"--{key}") if isinstance(value, CommandLineText) else value


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML text. An error is raised as a UsageError that names `source` and the line."""
    try:
        return yaml.load(text, _RecipeLoader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "YAML allows no tab here. Use spaces" if "'\\t'" in str(error.problem) else error.problem
        hint = " The text holds a no-break space: type an ordinary one." if "\xa0" in text else ""
        raise UsageError(f"{source}{where}: {problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{source} is not a YAML file: {' '.join(str(error).split())}") from None


# Entries of reward_funcs


class RewardEntry(NamedTuple):
    """One entry of `reward_funcs`, which is written as a name or as `name: {argument: value}`."""

    name: str
    arguments: Mapping[str, Any]


def parse_reward_entries(reward_funcs: Any) -> list[RewardEntry]:
    """Parse the value of `reward_funcs`, which key validation has already made a list or None."""
    return check_each(_parse_reward_entry, reward_funcs or ())


def check_arguments_can_be_saved(entry: RewardEntry) -> None:
    """Raise a UsageError if `run.json` could not store a reward's arguments exactly as they were written."""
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
