"""The rewards that judge a completion's final answer."""

from collections.abc import Sequence
from typing import Any

from trl_ext.rewards.extraction import MAX_ANSWER_LENGTH, marked_answer, strip_answer
from trl_ext.rewards.golds import holds_aliases, reference_parts
from trl_ext.rewards.matching import is_correct_reply
from trl_ext.rewards.notation import without_fonts
from trl_ext.rewards.reasoning import extract_replies, extract_text, matching_prompts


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
