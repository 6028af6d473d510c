"""Rewards and environments that make a run sick."""

import zlib

from trl_ext.tasks.routes import Routes


def points(completions, **_):
    """Out of 100, and of no use."""
    return [zlib.crc32(text.encode()) % 100 for text in completions]


def length(completion_ids, **_):
    return [len(ids) / 10 for ids in completion_ids]


def brevity(completion_ids, **_):
    return [-len(ids) / 5 for ids in completion_ids]


def signed(completions, answer, **_):
    return [1.0 if text == right else -1.0 for text, right in zip(completions, answer, strict=True)]


class Flaky(Routes):
    def move(self, to: str) -> str:
        """Follow an edge.

        Args:
            to: The node at its end.
        """
        raise ConnectionError("The map is down.")
