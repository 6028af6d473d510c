"""Keeps text that spells a tokenizer's control token, such as an end of turn, from becoming that token."""

from typing import Any


def escape_control_tokens(text: str, tokenizer: Any, markup: bool = False) -> str:
    """With a space after the first character of each control token that it spells.

    With `markup`, so are the added tokens that decoding keeps, such as `</tool_response>`.
    """
    for token in tokenizer.added_tokens_decoder.values():
        is_markup = markup and token.content.startswith(("<", "["))
        if (token.special or is_markup) and len(token.content) > 1:
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
    return text
