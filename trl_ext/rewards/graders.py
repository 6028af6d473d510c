"""The built-in reward functions: for final answers, for lists, and for SRPO's reflections.

A "reply" is a completion without its reasoning. A "cell" is one row's value in the dataset's `answer` column.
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

_RewardFunc = Callable[..., list[float | None]]
_BULLET = re.compile(r"\s*(?:\d+[.)]|[-*•])\s+")
_REFLECTION_TAGS = ["think", "answer", "reflection", "think", "answer"]
_OPENING_TAG = re.compile("<(think|answer|reflection)>")


def exact_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Give 1 if the final answer is the same text as `answer`, 0 if not, and None if `answer` is empty.

    Surrounding whitespace and closing punctuation are ignored. The final answer is the last one that is marked with
    `\\boxed{}`, `####` or `<answer>`, or else the whole reply. Reasoning, such as the text in `<think>`, is not read.
    """
    replies = extract_replies(completions, _.get("prompts"))
    return [_exact_score(reply, cell) for reply, cell in zip(replies, answer, strict=True)]


def _exact_score(reply: str, cell: Any) -> float | None:
    parts = reference_parts(cell)
    if (
        not parts and isinstance(cell, str) and cell.lstrip().startswith("[")
    ):  # the text `[]` is an answer, and not an empty cell
        parts = [strip_answer(cell)]
    if not parts:
        return None
    accepted = parts if holds_aliases(cell) else [", ".join(parts)]
    accepted.append(strip_answer(str(cell)))  # the task may be to write a list
    marked = marked_answer(reply)
    given = strip_answer(reply if marked is None else marked)
    if len(given) <= MAX_ANSWER_LENGTH and given.startswith("\\"):  # words in a box are written as `\text{...}`
        return float(given in accepted or without_fonts(given) in accepted)
    return float(given in accepted)


def math_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Give 1 if the final answer is mathematically equal to `answer`, 0 if not, and None if `answer` is empty.

    The final answer is the last marked answer outside any reasoning, unless a later statement corrects it. Without a
    mark, it is what follows the last "the answer is" or "Answer:", or else the last value in the reply. If `answer` is
    a plain number, the final answer must be one number too: an unevaluated sum such as `30 × 40` gets 0.
    """
    replies = extract_replies(completions, _.get("prompts"))
    questions = [extract_text(prompt or "") for prompt in matching_prompts(completions, _.get("prompts"))]
    return [_math_score(*row) for row in zip(replies, answer, questions, strict=True)]


def _math_score(reply: str, cell: Any, question: str) -> float | None:
    parts = reference_parts(cell)
    if not parts:
        return None
    if holds_aliases(cell):
        return float(any(is_correct_reply(reply, [name], question) for name in parts))
    return float(is_correct_reply(reply, parts, question))


def answer_format(completions: Sequence[Any], **_: Any) -> list[float]:
    """Give 1 if the reply marks a final answer with `\\boxed{}`, `####` or `<answer>`, right or wrong, and else 0."""
    return [float(bool(marked_answer(reply))) for reply in extract_replies(completions, _.get("prompts"))]


def list_hits(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Count how many of the items in `answer` the reply lists, one item per line. Give None if `answer` is empty.

    A repeated item counts once. Case, spacing, bold, and a bullet or number at the start of a line are ignored.
    """
    return make_list_hits()(completions, answer, **_)


def make_list_hits(*, k: int | None = None) -> Callable[..., list[float | None]]:
    """Return a `list_hits` that reads only the first `k` non-blank lines of a reply."""
    if k is not None and k < 1:
        raise UsageError(f"The k of list_hits is {k}, but must be at least 1.")

    def list_hits(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
        scores: list[float | None] = []
        for reply, cell in zip(extract_replies(completions, _.get("prompts")), answer, strict=True):
            relevant = {_normalise_item(item) for item in reference_items(cell)} - {""}
            lines = [line for line in reply.split("\n") if line.strip()]
            named = {_item_on_line(line, relevant) for line in lines[:k]}
            scores.append(float(len(named & relevant)) if relevant else None)
        return scores

    return list_hits


def _item_on_line(line: str, relevant: set[str]) -> str:
    """Return the normalised line without its bullet, unless the bullet is part of a name, as in `1. FC Köln`."""
    bullet = _BULLET.match(line)
    if bullet is None or _normalise_item(line) in relevant:
        return _normalise_item(line)
    return _normalise_item(line[bullet.end() :])


def _normalise_item(text: str) -> str:
    return " ".join(text.replace("**", "").casefold().split())


def reflection_reward(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Reward a completion that answers, reflects and answers again, as in SRPO (arXiv 2506.01713).

    The expected format is `<think>`, `<answer>`, `<reflection>`, `<think>`, `<answer>`. The score depends on the
    format, on which of the two answers are correct, and on the length. The values are those of the authors' code; use
    `make_reflection_reward` to change them.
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
    grader: _RewardFunc = math_answer,
) -> _RewardFunc:
    """Return a `reflection_reward` with [other values](rewards.md#the-reflection-reward).

    Args:
        fixed: The score if the first answer is wrong and the last is correct.
        kept: The score if both answers are correct.
        broken: The score if the first answer is correct and the last is wrong.
        still_wrong: The score if both answers are wrong.
        single: The score if there is only one answer, and it is correct.
        format_bonus: Added if the completion has exactly the expected format.
        length_weight: The weight of the length term, a bell curve whose peak is 1.
        target_length: Where the length term peaks, as a multiple of the length of the first thought and answer.
        max_length: The multiple at which the length term has fallen to 1/e.
        length: Measures a text. By default it counts characters.
        grader: The reward function that grades each answer. It gets only `completions` and `answer`.
    """
    if max_length <= target_length:
        raise UsageError(f"The reflection reward's max_length ({max_length:g}) must be above its target_length.")
    by_correctness: dict[tuple[bool, ...], float] = {
        (False, True): fixed,
        (True, True): kept,
        (True, False): broken,
        (False, False): still_wrong,
        (True,): single,
        (False,): 0.0,
    }

    def length_term(text: str, thoughts: list[str], answers: list[str]) -> float:
        """Return the paper's f_len: a bell curve over the total length, as a multiple of the first attempt's length."""
        if len(thoughts) < 2 or len(answers) < 2:
            return 0.0
        multiple = length(text) / max(length(thoughts[0]) + length(answers[0]), 1)
        return math.exp(-(((multiple - target_length) / (max_length - target_length)) ** 2))

    def score(text: str, reference: Any) -> float | None:
        parts, has_other_text = _split_tagged_parts(text)
        thoughts, answers = ([part.content for part in parts if part.tag == tag] for tag in ("think", "answer"))
        graded_answers = [answers[0], answers[-1]] if len(answers) > 1 else answers or [""]
        grades = grader(
            completions=[f"<answer>{given}</answer>" for given in graded_answers],
            answer=[reference] * len(graded_answers),
        )
        if None in grades:
            return None
        is_well_formed = [part.tag for part in parts] == _REFLECTION_TAGS and not has_other_text
        answer_score = by_correctness[tuple((grade or 0.0) >= 1 for grade in grades)]
        return format_bonus * is_well_formed + answer_score + length_weight * length_term(text, thoughts, answers)

    def reflection_reward(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
        texts = restore_markers(completions, _.get("prompts"))
        return [score(text, reference) for text, reference in zip(texts, answer, strict=True)]

    return reflection_reward


class _TaggedPart(NamedTuple):
    tag: str
    content: str


def _split_tagged_parts(text: str) -> tuple[list[_TaggedPart], bool]:
    """Return the tagged parts that are closed and not empty, and whether the text holds anything else.

    A tag inside another part is treated as content, so a guess within reasoning is not an answer.
    """
    parts, has_other_text, position = [], False, 0
    while opening := _OPENING_TAG.search(text, position):
        closing = f"</{opening[1]}>"
        end = text.find(closing, opening.end())
        if end < 0:
            break
        content = text[opening.end() : end].strip()
        if content:
            parts.append(_TaggedPart(opening[1], content))
        if not content or text[position : opening.start()].strip():
            has_other_text = True
        position = end + len(closing)
    return parts, has_other_text or bool(text[position:].strip())
