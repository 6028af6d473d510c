"""SRPO's reward for a completion that answers, reflects, and answers again (arXiv 2506.01713)."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trl_ext.errors import UsageError
from trl_ext.rewards.graders import math_answer
from trl_ext.rewards.reasoning import restore_markers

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
