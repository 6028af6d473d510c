"""The rewards that judge a completion's final answer.

Scores a list of one item a line against the items that are relevant.

SRPO's reward for a completion that answers, reflects, and answers again (arXiv 2506.01713).
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trl_ext.errors import UsageError
from trl_ext.rewards.extraction import (
    MAX_ANSWER_LENGTH,
    holds_aliases,
    marked_answer,
    reference_items,
    reference_parts,
    strip_answer,
    without_fonts,
)
from trl_ext.rewards.matching import is_correct_reply
from trl_ext.rewards.reasoning import extract_replies, extract_text, matching_prompts, restore_markers


def exact_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the final answer is the same text as `answer`, apart from surrounding space and closing punctuation.

    The final answer is the last one marked with `\\boxed{}`, `####` or `<answer>`, or else the whole reply. Reasoning,
    as in `<think>`, is no part of the reply.
    """
    replies = extract_replies(completions, _.get("prompts"))
    return [_exact_score(reply, cell) for reply, cell in zip(replies, answer, strict=True)]


def math_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the final answer equals `answer` mathematically.

    The final answer is the last marked one outside any reasoning, unless a later statement corrects it; else what
    follows the last "the answer is" or "Answer:"; else its last value. Against a plain number it must be one number,
    and not a sum that is left to do.
    """
    replies = extract_replies(completions, _.get("prompts"))
    questions = [extract_text(prompt or "") for prompt in matching_prompts(completions, _.get("prompts"))]
    return [_math_score(*row) for row in zip(replies, answer, questions, strict=True)]


def answer_format(completions: Sequence[Any], **_: Any) -> list[float]:
    """1 if the reply marks a final answer with `\\boxed{}`, `####` or `<answer>`, right or wrong."""
    return [float(bool(marked_answer(reply))) for reply in extract_replies(completions, _.get("prompts"))]


def _math_score(reply: str, cell: Any, question: str) -> float | None:
    parts = reference_parts(cell)
    if not parts:
        return None
    if holds_aliases(cell):
        return float(any(is_correct_reply(reply, [name], question) for name in parts))
    return float(is_correct_reply(reply, parts, question))


def _exact_score(reply: str, cell: Any) -> float | None:
    parts = reference_parts(cell)
    if not parts and isinstance(cell, str) and cell.lstrip().startswith("["):  # the text `[]`
        parts = [strip_answer(cell)]
    if not parts:
        return None
    accepted = parts if holds_aliases(cell) else [", ".join(parts)]
    accepted.append(strip_answer(str(cell)))  # the task may be to write a list
    marked = marked_answer(reply)
    given = strip_answer(reply if marked is None else marked)
    if len(given) <= MAX_ANSWER_LENGTH and given.startswith("\\"):  # a box holds words as `\text{...}`
        return float(given in accepted or without_fonts(given) in accepted)
    return float(given in accepted)


_BULLET = re.compile(r"\s*(?:\d+[.)]|[-*•])\s+")


def list_hits(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """How many of the items in `answer` the reply names, each on a line of its own. A repeated item counts once.

    Case, spacing, bold, and a bullet or number in front of a line are ignored.
    """
    return make_list_hits()(completions, answer, **_)


def make_list_hits(*, k: int | None = None) -> Callable[..., list[float | None]]:
    """A `list_hits` that reads only the first `k` lines of a reply, not counting blank ones."""
    if k is not None and k < 1:
        raise UsageError(f"The k of list_hits is {k}, but must be at least 1.")

    def list_hits(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
        scores: list[float | None] = []
        for reply, cell in zip(extract_replies(completions, _.get("prompts")), answer, strict=True):
            relevant = {_plain(item) for item in reference_items(cell)} - {""}
            lines = [line for line in reply.split("\n") if line.strip()]
            named = {_item_on(line, relevant) for line in lines[:k]}
            scores.append(float(len(named & relevant)) if relevant else None)
        return scores

    return list_hits


def _item_on(line: str, relevant: set[str]) -> str:
    """The line without its bullet, unless that is part of a name, as in `1. FC Köln`."""
    bullet = _BULLET.match(line)
    if bullet is None or _plain(line) in relevant:
        return _plain(line)
    return _plain(line[bullet.end() :])


def _plain(text: str) -> str:
    return " ".join(text.replace("**", "").casefold().split())


_Reward = Callable[..., list[float | None]]
_FORMAT = ["think", "answer", "reflection", "think", "answer"]
_OPENING = re.compile("<(think|answer|reflection)>")


class _Part(NamedTuple):
    tag: str
    content: str


def reflection_reward(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """SRPO's reward for `<think>`, `<answer>`, `<reflection>`, `<think>`, `<answer>`, by what the reflection changed.

    It has the values of the authors' code. `make_reflection_reward` gives one with others.
    """
    return make_reflection_reward()(completions, answer, **_)


def make_reflection_reward(
    *,
    fixed: float = 1.0,
    kept: float = 0.75,
    broken: float = 0.25,
    still_wrong: float = 0.0,
    single: float = 0.5,
    format_bonus: float = 0.5,
    length_weight: float = 0.1,
    target_length: float = 2.0,
    max_length: float = 2.5,
    length: Callable[[str], int] = len,
    grader: _Reward = math_answer,
) -> _Reward:
    """A `reflection_reward` with [other values](rewards.md#the-reflection-reward)."""
    if max_length <= target_length:
        raise UsageError(f"The reflection reward's max_length ({max_length:g}) must be above its target_length.")
    by_verdicts: dict[tuple[bool, ...], float] = {
        (False, True): fixed,
        (True, True): kept,
        (True, False): broken,
        (False, False): still_wrong,
        (True,): single,
        (False,): 0.0,
    }

    def length_term(text: str, thoughts: list[str], answers: list[str]) -> float:
        """f_len, a bell curve over the whole length as a multiple of the first attempt's."""
        if len(thoughts) < 2 or len(answers) < 2:
            return 0.0
        multiple = length(text) / max(length(thoughts[0]) + length(answers[0]), 1)
        return math.exp(-(((multiple - target_length) / (max_length - target_length)) ** 2))

    def score(text: str, gold: Any) -> float | None:
        parts, has_other_text = _parts(text)
        thoughts, answers = ([part.content for part in parts if part.tag == tag] for tag in ("think", "answer"))
        judged = [answers[0], answers[-1]] if len(answers) > 1 else answers or [""]
        grades = grader(completions=[f"<answer>{given}</answer>" for given in judged], answer=[gold] * len(judged))
        if None in grades:
            return None
        is_well_formed = [part.tag for part in parts] == _FORMAT and not has_other_text
        for_answers = by_verdicts[tuple((grade or 0.0) >= 1 for grade in grades)]
        return format_bonus * is_well_formed + for_answers + length_weight * length_term(text, thoughts, answers)

    def reflection_reward(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
        texts = restore_markers(completions, _.get("prompts"))
        return [score(text, gold) for text, gold in zip(texts, answer, strict=True)]

    return reflection_reward


def _parts(text: str) -> tuple[list[_Part], bool]:
    """The tagged parts that are closed and not empty, and whether the text holds anything else.

    A tag within another part is only content, so a guess within reasoning is no answer.
    """
    parts, has_other_text, position = [], False, 0
    while opening := _OPENING.search(text, position):
        closing = f"</{opening[1]}>"
        end = text.find(closing, opening.end())
        if end < 0:
            break
        content = text[opening.end() : end].strip()
        if content:
            parts.append(_Part(opening[1], content))
        if not content or text[position : opening.start()].strip():
            has_other_text = True
        position = end + len(closing)
    return parts, has_other_text or bool(text[position:].strip())
