"""An exact annotator for text2grad on the proving ground, where no model can write one."""

import json
from typing import Any


def first_slip(response: str, answer: str, **_: Any) -> str:
    """Praises the digits up to the first wrong one, and faults the rest."""
    right = next(response[:n] for n in range(len(response), -1, -1) if answer.startswith(response[:n]))
    return json.dumps({"good_spans": [right], "poor_spans": [response[len(right) :]]})
