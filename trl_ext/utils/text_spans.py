"""From places in a decoded text to the tokens that wrote them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache


def token_spans(
    ids: Sequence[int], spans: Sequence[tuple[int, int]], decode: Callable[[Sequence[int]], str]
) -> list[slice]:
    """For each (start, end) in `decode(ids)`, the tokens that overlap it.

    It decodes prefixes, since the text may be tokenised otherwise than the policy sampled it.
    """

    @cache
    def written(count: int) -> int:
        """The number of characters in the first `count` tokens, less one that is half written."""
        return len(decode(ids[:count]).rstrip("\ufffd"))

    counts, result = range(len(ids) + 1), []
    for start, end in spans:
        first = bisect_left(counts, start, key=written)
        if written(first) > start:  # the span starts within the token before
            first -= 1
        result.append(slice(first, bisect_left(counts, end, key=written)))
    return result
