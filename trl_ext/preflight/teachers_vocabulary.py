"""Whether a teacher means by each token id what the policy means, and ends its turns with the same token."""

from collections.abc import Callable, Sequence
from typing import Any

from trl_ext.backend.tokenization import CompletionEncoder

_SAMPLE_CHAT = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "the reply"}]
_IDS_AT_ONCE = 4096


class PolicyVocabulary:
    """The policy's tokens. Ids past these, with which a head is padded, belong to no token and do not count."""

    def __init__(self, processor: Any) -> None:
        self._processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        tokenizer = self.tokenizer
        self.tokens: dict[int, str] = {index: token for token, index in tokenizer.get_vocab().items()}
        self.special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        template = str(getattr(processor, "chat_template", None) or tokenizer.chat_template or "")
        ends = (tokenizer.bos_token_id, tokenizer.eos_token_id)
        spare = {index for index in self.special if index not in ends and self.tokens[index] not in template}
        self.used = sorted(self.tokens.keys() - spare)
        self.spare = sorted(spare - {tokenizer.pad_token_id})
        """Special tokens that no prompt or turn holds, such as reserved ones. Models of one family differ in these."""

    def differences(self, teacher: Any, ids: Sequence[int]) -> str | None:
        """In words, how the teacher's tokenizer differs at these ids, if it does."""
        theirs = {index: token for token, index in teacher.get_vocab().items()}
        differing = [index for index in ids if theirs.get(index) != self.tokens[index]]
        if not differing:
            return None
        first = self._describe(differing[0], self.tokens[differing[0]], theirs.get(differing[0]))
        return first if len(differing) == 1 else f"{first}, and {len(differing) - 1:,} more of {len(ids):,} differ"

    def first_difference(self, decode: Callable[[Sequence[int]], str], ids: Sequence[int]) -> str | None:
        """As `differences`, for a tokenizer that can only be asked to decode, as a server's."""

        def differs(some: Sequence[int]) -> bool:
            """But for spaces, which some tokenizers tidy up."""
            return decode(some).replace(" ", "") != str(self.tokenizer.decode(list(some))).replace(" ", "")

        for start in range(0, len(ids), _IDS_AT_ONCE):
            some = ids[start : start + _IDS_AT_ONCE]
            if not differs(some):
                continue
            while len(some) > 1:
                half = len(some) // 2
                some = some[:half] if differs(some[:half]) else some[half:]
            return self._describe(some[0], self.tokenizer.decode(list(some)), decode(some))
        return None

    @staticmethod
    def _describe(index: int, ours: str, theirs: str | None) -> str:
        return f"id {index} is {ours!r} to the policy and {repr(theirs) if theirs else 'no token'} to the teacher"

    def end_of_turn(self) -> int:
        """Under the policy's chat template."""
        return end_of_turn(self._processor)

    def first_special_after_reply(self, ids: Sequence[int]) -> int | None:
        """Of `_SAMPLE_CHAT` under another template with this vocabulary, the token that ends the reply."""
        reply = _SAMPLE_CHAT[-1]["content"]
        ends = (
            index for i, index in enumerate(ids) if index in self.special and reply in self.tokenizer.decode(ids[:i])
        )
        return next(ends, None)


def end_of_turn(processor: Any) -> int:
    """The token that ends a reply in a chat. Without a chat template, that is the end of text."""
    return CompletionEncoder(processor).end_tokens(_SAMPLE_CHAT[:1], ())[-1]
