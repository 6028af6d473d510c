"""One HTML page about runs, which holds all that it needs."""

import json
import re
from collections.abc import Sequence
from importlib import resources

from plotly.offline import get_plotlyjs

from trl_ext.report.contents import page_data
from trl_ext.runs.folder import to_json_safe
from trl_ext.runs.folder_arms import Arm


def render_page(arms: Sequence[Arm], by: str | None = None) -> str:
    """Text from users and models reaches the page only as JSON, which its script shows with `textContent`."""
    files = resources.files(__name__)
    parts = {name: (files / f"page.{name}").read_text(encoding="utf-8") for name in ("html", "css", "js")}
    parts["plotly"] = get_plotlyjs()
    parts["data"] = json.dumps(to_json_safe(page_data(arms, by)), separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"/\* (css|js|plotly|data) \*/", lambda slot: parts[slot[1]], parts["html"])
