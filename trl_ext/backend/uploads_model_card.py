"""The part of a model card that names the run's plugins, and cites their papers."""

import re
from collections.abc import Mapping
from importlib.metadata import version

from trl_ext.api.plugin import Plugin


def model_card_section(plugins: Mapping[str, Plugin]) -> str:
    """Options are left out: they may hold paths, addresses and prompts."""
    lines = [
        "",
        "## Plugins",
        "",
        f"It was trained with these plugins of trl-ext {version('trl-ext')}, in this order.",
        "",
    ]
    for name, plugin in plugins.items():
        paper = re.sub(r"arXiv (\d{4}\.\d{4,5})", r"[arXiv \1](https://arxiv.org/abs/\1)", _as_text(plugin.paper))
        lines.append(f"- **{_as_text(name)}**{f': {paper}' if paper else ''}")
        if plugin.sourcing:
            lines.append(f"  - Source: {_as_text(plugin.sourcing)}")
        lines += [f"  - Departure: {_as_text(departure)}" for departure in plugin.departures]
    return "\n".join([*lines, ""])


def _as_text(words: str) -> str:
    """With nothing that Markdown would read as markup."""
    return re.sub(r"[\\`*_\[\]<>$~&]", r"\\\g<0>", " ".join(words.split()))
