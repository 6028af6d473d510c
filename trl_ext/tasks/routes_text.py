"""The task `routes-text`, a single-turn form of `routes`: write a whole walk that visits some waypoints in order.

A problem of level n has n waypoints. The prompt `[D][K]A` means: start at A, then visit D and K. The answer `BDFK` is
correct if each move follows an edge, and the walk ends as soon as it has reached D and then K. So a prompt has many
correct answers, of different lengths.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trl_ext.tasks.routes import EDGES, as_waypoint, problems, shortest_walk

LEVELS = range(1, 9)
_PROMPTS = 32  # of each level, in each split


class Progress(NamedTuple):
    """How far a walk got."""

    moves: int
    """The number of moves that count. These end at the last waypoint, or before the first move that follows no edge."""
    reached: int
    """The number of waypoints reached."""


def progress(walk: str, start: str, waypoints: str) -> Progress:
    """Follow a walk from `start`, and return how far it got."""
    node, reached = start, 0
    for moves, following in enumerate(walk):
        if reached == len(waypoints) or following not in EDGES[node]:
            return Progress(moves, reached)
        node = following
        reached += node == waypoints[reached]
    return Progress(len(walk), reached)


def arrives(completions: Sequence[str], start: Sequence[str], waypoints: Sequence[str], **_: Any) -> list[float]:
    """Reward a correct walk with 1, and any other with 0."""
    walks = zip(completions, start, waypoints, strict=True)
    return [float(progress(walk, node, required) == (len(walk), len(required))) for walk, node, required in walks]


def waypoints_reached(
    completions: Sequence[str], start: Sequence[str], waypoints: Sequence[str], **_: Any
) -> list[float]:
    """Reward a walk with the fraction of the waypoints that it reached.

    The last waypoint counts only if the walk stops there, so a reward of 1 means that the walk is correct.
    """
    fractions = []
    for walk, node, required in zip(completions, start, waypoints, strict=True):
        moves, reached = progress(walk, node, required)
        overshoots = reached == len(required) and moves < len(walk)
        fractions.append((reached - overshoots) / len(required))
    return fractions


def question(stops: str) -> str:
    """Return the prompt for these stops, which are the start node followed by the waypoints."""
    return "".join(map(as_waypoint, stops[1:])) + stops[0]


def splits() -> dict[str, list[dict[str, Any]]]:
    """Return the task's `train` and `test` rows."""
    return {
        name: [_make_row(stops) for level in LEVELS for stops in problems(level)[name][:_PROMPTS]]
        for name in ("train", "test")
    }


def _make_row(stops: str) -> dict[str, Any]:
    """Return the dataset row for these stops, with a shortest walk as its solution."""
    walk = "".join(map(shortest_walk, stops, stops[1:]))
    level = len(stops) - 1
    return {"prompt": question(stops), "start": stops[0], "waypoints": stops[1:], "solution": walk, "level": level}
