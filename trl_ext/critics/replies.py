"""Decodes a local critic's reply with the markers of its reasoning, so that the reasoning can be left out."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby

from trl_ext.rewards.reasoning import REASONING_MARKERS, marker_opened_by_prompt

_ALL_MARKERS = " ".join(chain(*REASONING_MARKERS.items()))
_PROMPT_TAIL = 32  # tokens, which is room for any marker


class ReplyDecoder:
    """Keeps what plain decoding loses: a marker that the prompt ends with, and markers that are special tokens."""

    def __init__(self, vocabulary: Mapping[str, int]) -> None:
        self._pieces = {index: token for token, index in vocabulary.items() if token in _ALL_MARKERS}
        self.has_markers = any(marker in vocabulary for marker in REASONING_MARKERS)
        """Whether the vocabulary has a token that opens reasoning."""

    def decode(self, prompt_ids: Sequence[int], ids: Sequence[int], decode: Callable[[list[int]], str]) -> str:
        """Return the reply's text. `decode` is the tokenizer's, and drops special tokens."""
        dropped = {index: token for index, token in self._pieces.items() if not decode([index])}

        def spell(tokens: Sequence[int]) -> str:
            runs = groupby(tokens, key=dropped.__contains__)
            return "".join("".join(dropped[i] for i in run) if special else decode(list(run)) for special, run in runs)

        return marker_opened_by_prompt(spell(prompt_ids[-_PROMPT_TAIL:])) + spell(ids)
