"""Recovers the markers of reasoning that TRL's completions lack.

A chat template may write the opening marker into the prompt, decoding drops markers that are special tokens, and a
tokenizer's response template moves the reasoning into a field of its own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trl_ext.api.solutions import REASONING_FIELDS
from trl_ext.backend.tokenization_decoding import decode_ids
from trl_ext.rewards.reasoning import REASONING_MARKERS, DecodedText, extract_text, marker_opened_by_prompt
from trl_ext.utils.packed import as_array

_PROMPT_TAIL = 32  # tokens, which is room for any marker


class ReasoningRestorer:
    """Knows one tokenizer, and the prompts of the rows that are about to be scored."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special_tokens: dict[int, str] = {}
        self._is_kept = np.zeros(0, np.bool_)
        """For each id, whether decoding is known to keep it."""
        self.endings: list[str] = []
        """How each row's prompt ends, as the model saw it."""

    def record_prompts(self, prompt_ids: Sequence[Sequence[int]]) -> None:
        self.endings = [self._tokenizer.decode(list(ids[-_PROMPT_TAIL:])).rstrip() for ids in prompt_ids]

    def endings_of(self, rows: int) -> list[str]:
        """`endings` for so many rows. They are empty if the prompts that were noted are those of other rows."""
        return self.endings if len(self.endings) == rows else [""] * rows

    def restore(self, completions: list[Any], prompts: list[Any], completion_ids: list[Any]) -> list[Any]:
        """Equal completions, in which a text that has lost a marker is a `DecodedText`."""
        rows = zip(completions, prompts, completion_ids, self.endings_of(len(completions)), strict=True)
        return [self._restored(*row) for row in rows]

    def _restored(self, completion: Any, prompt: Any, ids: Sequence[int], ending: str) -> Any:
        if not isinstance(completion, str) and len(completion) != 1:  # tool calls, which TRL has parsed
            return completion
        text = DecodedText(extract_text(completion))
        text.full_text = self._whole(
            completion, ids, marker_opened_by_prompt(ending) or marker_opened_by_prompt(prompt)
        )
        if text.full_text == text:
            return completion
        return text if isinstance(completion, str) else [completion[0] | {"content": text}]

    def _whole(self, completion: Any, ids: Sequence[int], opener: str) -> str:
        """The text, with its lost markers written as `<think>` and `</think>`."""
        text = extract_text(completion)
        message = {} if isinstance(completion, str) else completion[0]
        thought = next((message[field] for field in REASONING_FIELDS if message.get(field)), None)
        if thought is not None:
            return f"<think>{thought}</think>{text}" if text else f"<think>{thought}"

        specials = self._special_tokens_in(ids)
        lost = [
            start
            for start, end in REASONING_MARKERS.items()
            if start == opener or any(s in start + end for s in specials)
        ]
        if not lost:
            return text
        text = decode_ids(self._tokenizer, ids, skip_special_tokens=False)
        if not text.lstrip().startswith(opener):
            text = opener + text
        for start in lost:  # by way of placeholders, since `<think>` itself may be a special token
            text = text.replace(start, "\0<").replace(REASONING_MARKERS[start], "\0>")
        for special in specials:
            text = text.replace(special, "")
        return text.replace("\0<", "<think>").replace("\0>", "</think>")

    def _special_tokens_in(self, ids: Sequence[int]) -> set[str]:
        """The texts of those of the tokens that decoding drops. Each id is decoded once in a run."""
        array = as_array(ids, np.int64)
        if (missing := array.max(initial=0) + 1 - len(self._is_kept)) > 0:
            self._is_kept = np.pad(self._is_kept, (0, missing))
        others = set(array[~self._is_kept[array]].tolist())
        for token in others.difference(self._special_tokens):
            if self._tokenizer.decode([token], skip_special_tokens=True):
                self._is_kept[token] = True
            else:
                self._special_tokens[token] = self._tokenizer.decode([token])
        return {self._special_tokens.get(token, "") for token in others} - {""}
