"""The agent task `routes`: walk a fixed graph, one move per turn, and visit some waypoints in order.

A problem of level n has n waypoints. Its "stops" are the start node followed by the waypoints. The prompt `A[D][K]`
means: start at A, then visit D and K. Each move is a tool call, whose result names the next waypoint: `→B` `[D]` `→D`
`[K]` `→K` `[arrived]`. The edges are never shown, so the model must have learnt them.
"""

import random
import string
from collections.abc import Hashable
from functools import cache
from typing import Any

from trl_ext.api.episodes import encode_solution_turns

NODES = string.ascii_uppercase[:20]
LEVELS = range(1, 5)
MOST_MOVES = 16
ARRIVED, LOST, END_OF_TURN = "[arrived]", "[lost]", "<eos>"
_TRAIN, _HELD_OUT = 64, 32  # prompts of each level


def _make_edges() -> dict[str, tuple[str, ...]]:
    """Return four outgoing edges for each node. One leads to the next letter, so that every node is reachable."""
    rng, edges = random.Random(0), {}
    for node, following in zip(NODES, NODES[1:] + NODES[0], strict=True):
        edges[node] = (following, *rng.sample([other for other in NODES if other not in (node, following)], 3))
    return edges


EDGES = _make_edges()


class Routes:
    """The environment. Each waypoint earns an equal part of a total reward of 1, so 1 means that the walk arrived.

    The walk is lost if a move does not follow an edge, or if it has not arrived after `MOST_MOVES` moves.
    """

    def __init__(self) -> None:
        self.reset(NODES[0], NODES[1])

    def reset(self, start: str, waypoints: str, **_: Any) -> None:
        self._node, self._waypoints, self._reached, self._moves = start, waypoints, 0, 0
        self._ending: str | None = None

    def move(self, to: str) -> str:
        """Follow an edge.

        Args:
            to: The node at its end.

        Returns:
            The waypoint that is due, or how the walk ended.
        """
        if self._ending:
            return self._ending
        if to not in EDGES[self._node]:
            self._ending = LOST
            return self._ending
        self._node, self._moves = to, self._moves + 1
        if to == self._waypoints[self._reached]:
            self._reached += 1
        if self._reached == len(self._waypoints):
            self._ending = ARRIVED
        elif self._moves == MOST_MOVES:
            self._ending = LOST
        return self._ending or as_waypoint(self._waypoints[self._reached])

    @property
    def turn_state(self) -> Hashable:
        """The node and the number of waypoints reached, or how the walk ended.

        With the node alone, turns that head for different waypoints, or that come after the end, would look the same.
        """
        return self._ending or (self._node, self._reached)

    @property
    def reward_so_far(self) -> float:
        return self._reached / len(self._waypoints)

    def get_reward(self) -> float:
        return self.reward_so_far


def as_move(node: str) -> str:
    """Return the token for a move to this node."""
    return f"→{node}"


def as_waypoint(node: str) -> str:
    """Return the token for this node as a waypoint."""
    return f"[{node}]"


def question(stops: str) -> str:
    """Return the prompt for these stops."""
    return stops[0] + "".join(map(as_waypoint, stops[1:]))


@cache
def shortest_walk(start: str, goal: str) -> str:
    """Return the nodes of a shortest walk from `start` to `goal`, without `start`."""
    walks, queue = {start: ""}, [start]
    for node in queue:
        for neighbour in EDGES[node]:
            if neighbour not in walks:
                walks[neighbour] = walks[node] + neighbour
                queue.append(neighbour)
    return walks[goal]


def shown_move(node: str, goal: str, invalid_rate: float, random_rate: float, rng: random.Random) -> str:
    """Return a move for a demonstration that a model is warm-started on.

    With probability `invalid_rate` the move follows no edge, and with `random_rate` it follows a random edge. Otherwise
    it is on a shortest walk to `goal`.
    """
    roll = rng.random()
    if roll < invalid_rate:
        return rng.choice([other for other in NODES if other not in EDGES[node]])
    if roll < invalid_rate + random_rate:
        return rng.choice(EDGES[node])
    return shortest_walk(node, goal)[0]


def draw_stops(level: int, rng: random.Random) -> str:
    """Sample a start node and `level` waypoints, all different."""
    return "".join(rng.sample(NODES, level + 1))


def problems(level: int) -> dict[str, list[str]]:
    """Return the stops of one level's problems, split into `train` and `test`."""
    rng, distinct = random.Random(level), dict[str, None]()
    while len(distinct) < _TRAIN + _HELD_OUT:
        distinct[draw_stops(level, rng)] = None
    return {"train": list(distinct)[:_TRAIN], "test": list(distinct)[_TRAIN:]}


def splits() -> dict[str, list[dict[str, Any]]]:
    """Return the task's `train` and `test` rows."""
    return {
        name: [_make_row(stops) for level in LEVELS for stops in problems(level)[name]] for name in ("train", "test")
    }


def _make_row(stops: str) -> dict[str, Any]:
    """Return the dataset row for these stops, with a shortest walk as its solution."""
    walk = "".join(map(shortest_walk, stops, stops[1:]))
    return {
        "prompt": [{"role": "user", "content": question(stops)}],
        "start": stops[0],
        "waypoints": stops[1:],
        "solution": encode_solution_turns([*(as_move(node) + END_OF_TURN for node in walk), END_OF_TURN]),
        "level": len(stops) - 1,
    }
