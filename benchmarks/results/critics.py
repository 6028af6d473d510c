"""Exact annotators for text2grad on the generated tasks, where no model can write one."""

import json
from typing import Any

from trl_ext.tasks.routes_text import progress


def first_slip(response: str, answer: str, **_: Any) -> str:
    """Praises the digits up to the first wrong one, and faults the rest."""
    right = next(response[:n] for n in range(len(response), -1, -1) if answer.startswith(response[:n]))
    return json.dumps({"good_spans": [right], "poor_spans": [response[len(right) :]]})


def first_bad_move(response: str, row: dict[str, Any], **_: Any) -> str:
    """On `routes-text`: faults the first move along no edge, or past the last waypoint. It knows no solution."""
    moves = progress(response, row["start"], row["waypoints"]).moves
    return json.dumps({"poor_spans": [response[max(moves - 1, 0) : moves + 1]] if moves < len(response) else []})
