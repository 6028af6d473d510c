import json
from pathlib import Path

import pytest

from trl_ext.cli import main
from trl_ext.jobs import collect as collecting
from trl_ext.jobs.collect import sample_held_out_groups

REWARD = """
def first_token(completions, prompts, **_):
    return [text[:1].isalpha() and prompt != "0+0=" for text, prompt in zip(completions, prompts)]
"""


def collect(recipe_path, output, *flags):
    settings = ["--samples", "48", "--eval_batch_size", "48", "--max_completion_length", "40"]
    return main(["collect", "project/model", "--recipe", recipe_path, "-o", output, *settings, *flags])


def test_it_keeps_verified_solutions_resumes_and_feeds_a_plugin(recipe, monkeypatch, capsys):
    path = recipe()
    Path(path).with_name("rewards.py").write_text(REWARD)
    assert collect(path, "whole.jsonl") == 0
    rows = [json.loads(line) for line in Path("whole.jsonl").read_text().splitlines()]
    assert [(row["question"], bool(row["solution"])) for row in rows] == [(f"{i}+{i}=", i > 0) for i in range(4)]
    assert all(text[0].isalpha() and len(text) < 40 for row in rows for text in row["solution"])

    calls, sample = [], sample_held_out_groups

    def interrupted(*arguments):
        calls.append(arguments[-1])
        if calls == [0, 1, 2]:
            raise KeyboardInterrupt
        return sample(*arguments)

    monkeypatch.setattr(collecting, "sample_held_out_groups", interrupted)
    assert collect(path, "again.jsonl") == 130
    assert collect(path, "again.jsonl", "--temperature", "0.5") == 2
    assert collect(path, "again.jsonl") == 0
    assert calls == [0, 1, 2, 2, 3]
    assert Path("again.jsonl").read_text() == Path("whole.jsonl").read_text()
    assert collect(path, "again.jsonl") == 2

    assert collect(path, "few.jsonl", "--keep", "1", "--drop_unsolved") == 0
    few = [json.loads(line)["solution"] for line in Path("few.jsonl").read_text().splitlines()]
    assert few == [row["solution"][:1] for row in rows[1:]]
    capsys.readouterr()
    assert (
        main(["train", path, "--dataset_name", "few.jsonl", "--plugins", "rlep", "--max_completion_length", "60"]) == 0
    )
    assert "6 rows added" in capsys.readouterr().out


def test_max_correct_counts_equal_solutions_and_leaves_only_the_hard_prompts(recipe, monkeypatch, capsys):
    monkeypatch.setattr(collecting, "collect_solutions", lambda *_: [[], ["a"], ["a", "a"], ["a", "a", "a"]])
    assert collect(recipe(), "hard.jsonl", "--max_correct", "2") == 0
    rows = map(json.loads, Path("hard.jsonl").read_text().splitlines())
    assert [row["solution"] for row in rows] == [[], ["a"], ["a"], []]
    assert collect(recipe(), "none.jsonl", "--max_correct", "0") == 2
    assert "--max_correct must be at least" in capsys.readouterr().err


@pytest.mark.parametrize(("correct", "warns"), [("True", True), ("ids[-1] == 1", False)], ids=["any", "finished"])
def test_it_says_when_most_correct_completions_are_cut_off(recipe, caplog, correct, warns):
    path = recipe()
    reward = f"def first_token(completion_ids, **_):\n    return [{correct} for ids in completion_ids]"
    Path(path).with_name("rewards.py").write_text(reward)
    assert collect(path, "kept.jsonl") == 0
    assert ("were cut off, and those are not kept. Raise max_completion_length" in caplog.text) == warns
