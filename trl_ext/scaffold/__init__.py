"""Create a new plugin package from the files in `templates/`, for `trl-ext new`."""

import keyword
import re
from pathlib import Path
from string import Template

from trl_ext.errors import UsageError

KINDS = ("advantage", "batch-editing", "curriculum", "objective", "token-weight", "turn-credit")
_TEMPLATES = Path(__file__).with_name("templates")
_TEMPLATE_IMPORTS = (
    "FakeRun",
    "Field",
    "Group",
    "Needs",
    "PlainPolicy",
    "Plugin",
    "PrivateAttr",
    "Recorder",
    "Run",
    "Tally",
    "Tensor",
    "Tokens",
)
"""Names that the templates import, which the plugin's class must not shadow."""


def create_plugin_package(path: Path, kind: str) -> Path:
    """Write a plugin package of one of the `KINDS`, and return its folder.

    The last part of `path` is the plugin's name. The folder gets that name as recipes spell it: lower case, with
    hyphens.

    Raises:
        UsageError: If the name is invalid or taken, or the folder is not empty or cannot be written.
    """
    from importlib.metadata import version  # imported here to keep `--help` fast
    from importlib.util import find_spec

    from trl_ext.utils.imports import EntryPointCatalogue

    name = path.name.lower().replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 40:
        raise UsageError(
            f"{path.name!r} cannot name a plugin. Use up to 40 letters, digits and hyphens, as in my-method."
        )
    if name in ("none", "null", "true", "false", "objective", "setup"):
        raise UsageError(f"{name!r} already means something else to a recipe or a plugin. Choose another name.")
    folder, package = path.with_name(name), f"trl_ext_{name.replace('-', '_')}"
    catalogue = EntryPointCatalogue("plugin")
    if name in catalogue.names or find_spec(package):
        owner = catalogue.describe_source(name) or f"the package {package}"
        raise UsageError(f"The name {name!r} is taken by {owner}. Choose another.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists, and is not an empty folder. Choose another name, or move it.")
    class_name = name.title().replace("-", "")
    if class_name in _TEMPLATE_IMPORTS or keyword.iskeyword(class_name):
        class_name += "Method"
    values = {"name": name, "package": package, "Class": class_name, "version": version("trl-ext")}
    values["base_recipe"] = "routes" if kind == "turn-credit" else "proving-ground"
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "recipe.yaml": "recipe.yaml",
        ".gitignore": "gitignore",
        f"{package}/__init__.py": f"{kind}.py",
        f"{package}/py.typed": "py.typed",
        f"tests/test_{name.replace('-', '_')}.py": f"{kind}-test.py",
    }
    try:
        for target, template in files.items():
            text = Template((_TEMPLATES / f"{template}.in").read_text(encoding="utf-8")).substitute(values)
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            (folder / target).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another place.") from None
    return folder
