"""A task for agents: walk a fixed graph, one move a turn, and pass some waypoints in order. Level n has n of them.

The prompt `A[D][K]` starts at A. A move is a call of the tool, whose result names the waypoint that is due:
`→B` `[D]` `→D` `[K]` `→K` `[arrived]`. Nothing shows the edges, so a model must have learnt them.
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


def _edges() -> dict[str, tuple[str, ...]]:
    """Four out of each node. One leads to the next letter, so that every node can be reached."""
    chance, edges = random.Random(0), {}
    for node, following in zip(NODES, NODES[1:] + NODES[0], strict=True):
        edges[node] = (following, *chance.sample([other for other in NODES if other not in (node, following)], 3))
    return edges


EDGES = _edges()


class Routes:
    """The environment. Each waypoint earns an equal share of 1, so a reward of 1 means that the walk arrived.

    A move along no edge ends the walk, and so does the last of `MOST_MOVES`.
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
        """The node alone would pool turns that head for different waypoints, or whose walk is over."""
        return self._ending or (self._node, self._reached)

    @property
    def reward_so_far(self) -> float:
        return self._reached / len(self._waypoints)

    def get_reward(self) -> float:
        return self.reward_so_far


def as_move(node: str) -> str:
    return f"→{node}"


def as_waypoint(node: str) -> str:
    return f"[{node}]"


def question(stops: str) -> str:
    """`stops` are the start and then the waypoints."""
    return stops[0] + "".join(map(as_waypoint, stops[1:]))


@cache
def shortest_walk(start: str, goal: str) -> str:
    """The nodes after `start`."""
    walks, queue = {start: ""}, [start]
    for node in queue:
        for neighbour in EDGES[node]:
            if neighbour not in walks:
                walks[neighbour] = walks[node] + neighbour
                queue.append(neighbour)
    return walks[goal]


def shown_move(node: str, goal: str, slips: float, wanders: float, chance: random.Random) -> str:
    """A move of a warm start. These shares follow no edge, and any edge. The rest are on a shortest walk."""
    luck = chance.random()
    if luck < slips:
        return chance.choice([other for other in NODES if other not in EDGES[node]])
    if luck < slips + wanders:
        return chance.choice(EDGES[node])
    return shortest_walk(node, goal)[0]


def draw_stops(level: int, chance: random.Random) -> str:
    return "".join(chance.sample(NODES, level + 1))


def problems(level: int) -> dict[str, list[str]]:
    """The stops of one level's prompts, split two ways."""
    chance, distinct = random.Random(level), dict[str, None]()
    while len(distinct) < _TRAIN + _HELD_OUT:
        distinct[draw_stops(level, chance)] = None
    return {"train": list(distinct)[:_TRAIN], "test": list(distinct)[_TRAIN:]}


def splits() -> dict[str, list[dict[str, Any]]]:
    return {name: [_row(stops) for level in LEVELS for stops in problems(level)[name]] for name in ("train", "test")}


def _row(stops: str) -> dict[str, Any]:
    walk = "".join(map(shortest_walk, stops, stops[1:]))
    return {
        "prompt": [{"role": "user", "content": question(stops)}],
        "start": stops[0],
        "waypoints": stops[1:],
        "solution": encode_solution_turns([*(as_move(node) + END_OF_TURN for node in walk), END_OF_TURN]),
        "level": len(stops) - 1,
    }
