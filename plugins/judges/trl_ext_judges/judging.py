"""Validates a judge, and parses its replies. Each parser raises ValueError if it cannot read the reply."""

import re

from trl_ext import Run, UsageError
from trl_ext.critics import Critic

_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def check_judge(judge: Critic, run: Run) -> None:
    """Raise UsageError if the judge cannot work, or has a `request` that would override the plugin's."""
    if getattr(judge, "request", None) is not None:
        raise UsageError(
            "it writes its own requests to the critic. Remove the critic's `request`, and set the plugin's `template`."
        )
    judge.check(run)


def all_tagged(reply: str, tag: str) -> list[str]:
    """Return the text between each `<tag>` and `</tag>`, skipping blank ones."""
    found = re.findall(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", reply, re.DOTALL | re.IGNORECASE)
    return [text.strip() for text in found if text.strip()]


def tagged(reply: str, tag: str) -> str:
    """Return the text in the last `<tag>`, because a judge may quote the tag before giving its decision."""
    found = all_tagged(reply, tag)
    if not found:
        raise ValueError(f"it wrote nothing between <{tag}> and </{tag}>")
    return found[-1]


def short_ruling(reply: str, tag: str) -> str:
    """Return the tag's content, or the whole reply if it has no tag, in lower case and without decoration."""
    *_, ruling = reply, *all_tagged(reply, tag)
    return ruling.strip(" *").removesuffix(".").casefold()


def approval(reply: str) -> float:
    """Parse a verdict: 1 for yes, 0 for no, or a score between them."""
    ruling = short_ruling(reply, "verdict")
    if ruling in _WORDS:
        return _WORDS[ruling]
    if not re.fullmatch(r"\d*\.?\d+(?:e-\d+)?", ruling) or float(ruling) > 1:
        raise ValueError("its verdict is not yes, no or a number from 0 to 1")
    return float(ruling)
