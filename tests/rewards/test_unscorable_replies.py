"""A reply that the reward cannot score is wrong. Only a prompt without a reference answer is left out."""

import json
from pathlib import Path

import pytest

from trl_ext.cli import main
from trl_ext.rewards.extraction import count_unscorable_as_wrong
from trl_ext.runs import statistics


@pytest.mark.parametrize(
    ("row", "verdicts", "counted"),
    [
        ({"answer": "4"}, [None, None], [False, False]),
        ({"answer": 0}, [None], [False]),
        ({"answer": "4"}, [True, None], [True, False]),
        ({"tests": "assert f(2) == 4"}, [None], [False]),
        ({"answer": None}, [True, None], [True, False]),
        ({"answer": "4", "solution": ""}, [None], [False]),
        ({"answer": ""}, [None, None], [None, None]),
        ({"solution": None}, [None], [None]),
    ],
)
def test_which_unscorable_replies_count(row, verdicts, counted):
    assert count_unscorable_as_wrong(row, verdicts) == counted


def test_an_unscorable_reply_is_no_better_than_the_worst():
    assert statistics.fill_unscored([[-3, None], [None, None]], [True, False]) == [[-3, -3], [None, None]]
    assert statistics.fill_unscored([[7, None]], [True]) == [[7, 0]]


def test_held_out_accuracy_and_rewards_count_unscorable_replies_as_wrong(recipe, capsys):
    keys = "eval_dataset_name: held.jsonl\neval_accuracy: true\neval_samples: 2\nmax_steps: 1"
    path = Path(recipe(f"reward_funcs: [rewards.py:picky]\n{keys}"))
    source = "def picky(answer, **_): return [1.0 if cell == '1' else None for cell in answer]"
    path.with_name("rewards.py").write_text(source)
    rows = [{"question": "1+1", "answer": answer} for answer in ("1", "2", "3", "4", "")]
    path.with_name("held.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["train", str(path)]) == 0
    assert "could not score 6 completions, which count as wrong" in capsys.readouterr().out
    last = json.loads(Path("out/evals.jsonl").read_text().splitlines()[-1])
    assert (last["unscorable"], last["overall"]["prompts"]) == (1, 4)
    means = [last["overall"]["pass@1"], last["reward"]["overall"], last["rewards"]["picky"]["overall"]]
    assert [estimate["mean"] for estimate in means] == [0.25] * 3
