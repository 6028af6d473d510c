"""The task `routes`."""

from itertools import islice

import pytest

from trl_ext import tasks
from trl_ext.analysis.folder import RunFolder
from trl_ext.cli import main
from trl_ext.episodes import turns_of_solution
from trl_ext.tasks import routes, routes_model


def test_every_solution_arrives_and_no_prompt_is_in_two_splits_or_the_warm_start():
    rows = [row for split in tasks.build("routes").values() for row in split]
    for row in rows:
        walk = routes.Routes()
        walk.reset(**row)
        *moves, _ = turns_of_solution(row["solution"])
        assert [walk.move(move[1]) for move in moves][-1] == routes.ARRIVED
        assert walk.get_reward() == 1
    prompts = {row["prompt"][0]["content"] for row in rows}
    assert len(prompts) == len(rows) == 4 * 96
    taught = {
        "".join(token for token, _ in episode).partition("<eos>")[0] for episode in islice(routes_model.lessons(), 2000)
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
