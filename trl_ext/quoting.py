"""Keeps text that spells a tokenizer's control token, such as an end of turn, from becoming that token."""

from typing import Any


def quoted(text: str, tokenizer: Any) -> str:
    """With a space after the first character of each control token that it spells."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and len(token.content) > 1:
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
    return text
