"""Reward functions in TRL's form. A recipe names them in `reward_funcs`."""

import re
from collections.abc import Sequence
from typing import Any

from trl_ext.rewards.extraction import (
    as_number,
    gold_answer,
    last_number,
    marked_answer,
    number_in_phrase,
    stated_answer,
    text_of,
    tidy,
)
from trl_ext.rewards.symbolic import equivalent

__all__ = ["answer_format", "exact_answer", "gold_answer", "marked_answer", "math_answer"]

_ONLY_MATHS = re.compile(r"(?:\\[a-zA-Z]+|[a-zA-Z](?![a-zA-Z])|[^a-zA-Z\n])+")


def exact_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the final answer is the same text as `answer`, apart from surrounding space and closing punctuation.

    The final answer is the last one marked with `\\boxed{}`, `####` or `<answer>`, or else the whole completion.
    """
    scores: list[float | None] = []
    for completion, gold in zip(completions, map(gold_answer, answer), strict=True):
        text = text_of(completion)
        marked = marked_answer(text)
        scores.append(None if gold is None else float(tidy(text if marked is None else marked) == gold))
    return scores


def math_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the final answer equals `answer` mathematically.

    The final answer is the last marked one; else what follows the last "the answer is" or "Answer:"; else the whole
    completion if it holds no words; else its last number.
    """
    golds = map(gold_answer, answer)
    return [
        None if gold is None else float(_solves(text_of(c), gold)) for c, gold in zip(completions, golds, strict=True)
    ]


def answer_format(completions: Sequence[Any], **_: Any) -> list[float]:
    """1 if the completion marks a final answer with `\\boxed{}`, `####` or `<answer>`, right or wrong."""
    return [float(bool(marked_answer(text_of(completion)))) for completion in completions]


def _solves(text: str, gold: str) -> bool:
    given = marked_answer(text)
    if given is None:
        given = stated_answer(text)
    if given is None:
        given = text.strip() if _ONLY_MATHS.fullmatch(text.strip()) else last_number(text)
    given = tidy(given or "")
    if not given or given == gold:
        return bool(given)
    if (gold_number := as_number(gold)) is not None:
        if (number := as_number(given)) is not None:
            return number == gold_number
        if not _ONLY_MATHS.fullmatch(given) and "\\" not in given:  # a phrase, such as "58 apples in all"
            given = number_in_phrase(given)
            return given is not None and _solves(f"#### {given}", gold)
    return equivalent(gold, given)
