"""The task `routes`."""

import json
from itertools import islice

import pytest

from benchmarks.results.critics import arrivals_and_bad_move
from trl_ext import tasks
from trl_ext.api.episodes import decode_solution_turns
from trl_ext.cli import main
from trl_ext.runs.folder import RunFolder
from trl_ext.tasks import routes, routes_text, tiny_models


def test_every_solution_arrives_and_no_prompt_is_in_two_splits_or_the_warm_start():
    rows = [row for split in tasks.build_splits("routes").values() for row in split]
    for row in rows:
        walk = routes.Routes()
        walk.reset(**row)
        *moves, _ = decode_solution_turns(row["solution"])
        assert [walk.move(move[1]) for move in moves][-1] == routes.ARRIVED
        assert walk.get_reward() == 1
    prompts = {row["prompt"][0]["content"] for row in rows}
    assert len(prompts) == len(rows) == 4 * 96
    taught = {
        "".join(token for token, _ in episode).partition("<eos>")[0]
        for episode in islice(tiny_models.routes_demonstrations(), 2000)
    }
    assert "A[B]" in taught | prompts
    assert not taught & prompts


def test_a_walk_earns_a_share_for_each_waypoint_and_ends_off_the_graph():
    walk = routes.Routes()
    walk.reset(start="A", waypoints="BD")
    assert (walk.move("B"), walk.reward_so_far, walk.turn_state) == ("[D]", 0.5, ("B", 1))
    assert walk.move("B") == routes.LOST
    assert (walk.move("C"), walk.get_reward()) == (routes.LOST, 0.5)


@pytest.mark.long
def test_the_shipped_recipe_learns(tmp_path):
    assert main(["train", "routes", "--output_dir", str(tmp_path / "run")]) == 0
    accuracy = RunFolder(tmp_path / "run").series["held_out/pass@1"]
    assert accuracy[40] > accuracy[0] + 0.1


def test_in_one_turn_every_solution_is_right_and_no_prompt_is_in_two_splits_or_a_lesson():
    rows = [row for split in tasks.build_splits("routes-text").values() for row in split]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    assert routes_text.arrives(columns["solution"], **columns) == [1] * 512
    stops = {row["start"] + row["waypoints"] for row in rows}
    assert len(stops) == 512
    assert stops.isdisjoint(taught for taught, _ in islice(tiny_models.routes_text_demonstrations([1], 0), 1000))


def test_a_walk_earns_the_share_of_its_waypoints_and_is_right_only_if_it_stops_at_the_last():
    """Each letter has an edge to the next."""
    assert "E" not in routes.EDGES["C"]
    walks = {"BCD": 1, "BC": 0.5, "BCDE": 0.5, "BCED": 0.5, "": 0, "B…CD": 0.5, "AB": 0}
    columns = {"start": "A" * len(walks), "waypoints": ["BD"] * len(walks)}
    assert routes_text.waypoints_reached(list(walks), **columns) == list(walks.values())
    assert routes_text.arrives(list(walks), **columns) == [share == 1 for share in walks.values()]


def test_the_critic_of_the_results_marks_arrivals_and_the_bad_move_where_they_are():
    first = routes.EDGES["A"][0]
    there_and_back = first + routes.shortest_walk(first, "A")
    nowhere = next(node for node in there_and_back if node not in routes.EDGES[first])
    walk = there_and_back + first + nowhere  # `first` is passed before it is due, and `nowhere` was a good move once
    spans = json.loads(arrivals_and_bad_move(walk, {"start": "A", "waypoints": f"A{first}T"}))
    ends = {kind: [walk.index(quote) + len(quote) for quote in quotes] for kind, quotes in spans.items()}
    assert ends == {"good_spans": [len(walk) - 2, len(walk) - 1], "poor_spans": [len(walk)]}
