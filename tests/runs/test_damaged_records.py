"""Damaged lines in a run folder, and in the progress file of `collect`."""

import json
import shutil
from pathlib import Path

import pytest

from trl_ext.cli import main
from trl_ext.jobs import collect as collecting
from trl_ext.jobs.collect import sample_held_out_groups
from trl_ext.runs import comparison, folder
from trl_ext.runs.folder import RunFolder

FILES = ("metrics.jsonl", "evals.jsonl", "groups.jsonl")
DAMAGE = {
    "bad JSON": lambda line: line[:20],
    "bad bytes": lambda line: line[:20] + b"\xff\x00" + line[22:],
    "missing fields": lambda line: b'{"format": 1}',
}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "frozen" / "0.1", tmp_path / "copy"))


def damage(path, index, how):
    lines = Path(path).read_bytes().split(b"\n")
    lines[index] = how(lines[index])
    Path(path).write_bytes(b"\n".join(lines))


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_resume_skips_damaged_lines_and_keeps_the_others(runs, caplog, kind):
    before = RunFolder(Path("stateful"))
    tokens, groups = before.series["generated_tokens"], before.groups
    for name in FILES:
        damage(Path("stateful", name), 0, DAMAGE[kind])
    assert main(["train", "stateful.yaml", "--resume_from_checkpoint"]) == 0
    assert all(f"{name} is damaged: skipping line 1." in caplog.text for name in FILES)
    after = RunFolder(Path("stateful"))
    assert after.groups == [group for group in groups[1:] if group["step"] <= 5]
    assert after.series["generated_tokens"] == {step: count for step, count in tokens.items() if step}


def test_a_report_outlives_damage_to_any_field_of_any_line(runs, caplog):
    from trl_ext.report import page_data

    for path in (Path("tba", name) for name in FILES):
        whole = path.read_bytes()
        for index, line in list(enumerate(whole.splitlines()))[:8]:
            for field in ("step", "seconds", "overall", "prompts", "protocol", "mean", "rows", "tokens"):
                if f'"{field}"'.encode() in line:
                    damage(path, index, lambda line, field=field: line.replace(f'"{field}"'.encode(), b'"?"'))
                    json.dumps(page_data(folder.find_arms(["remix", "tba"])), allow_nan=False)
                    path.write_bytes(whole)
    damage("tba/metrics.jsonl", 2, DAMAGE["bad bytes"])
    assert main(["report", "."]) == 0
    assert "skipping line 3." in caplog.text


def test_a_comparison_outlives_the_lines_that_hold_its_accuracy(runs):
    def row():
        return comparison.compare_arms(folder.find_arms(["remix", "tba"]))[1]

    before, lines = row(), Path("tba/metrics.jsonl").read_bytes().splitlines()
    for index, line in enumerate(lines):
        if b"held_out/pass@1" in line:
            damage("tba/metrics.jsonl", index, DAMAGE["bad JSON"])
    assert (row().final_score, row().differences["step"]) == (before.final_score, before.differences["step"])
    assert row().costs["generated_tokens"] == pytest.approx(before.costs["generated_tokens"], rel=0.25)


@pytest.mark.parametrize(("name", "field"), [("tba/run.json", "seed"), ("comparison.json", "runs")])
def test_a_damaged_description_is_named(runs, capsys, name, field):
    Path(name).write_text(Path(name).read_text().replace(f'"{field}"', '"?"'))
    assert main(["report", "."]) == 2
    assert f"{name} is damaged" in capsys.readouterr().err


def test_collect_keeps_each_solution_with_its_prompt(recipe, monkeypatch, caplog):
    path, sample = recipe(), sample_held_out_groups
    Path(path).with_name("rewards.py").write_text("def first_token(prompts, **_): return [1.0] * len(prompts)")

    def collect(output):
        flags = ["--samples", "16", "--eval_batch_size", "16", "--max_completion_length", "24"]
        return main(["collect", "project/model", "--recipe", path, "-o", output, *flags])

    def interrupted(*arguments):
        if arguments[-1] == 3:
            raise KeyboardInterrupt
        return sample(*arguments)

    assert collect("whole.jsonl") == 0
    expected = Path("whole.jsonl").read_text()
    assert len({str(json.loads(line)["solution"]) for line in expected.splitlines()}) == 4
    with monkeypatch.context() as patch:
        patch.setattr(collecting, "sample_held_out_groups", interrupted)
        assert collect("stopped.jsonl") == 130
    cases = [(0, DAMAGE["bad bytes"]), (1, DAMAGE["missing fields"]), (2, lambda line: line.replace(b'[["', b'[["x'))]
    for index, how in cases:
        damage(shutil.copy("stopped.progress.jsonl", f"{index}.progress.jsonl"), index, how)
        assert collect(f"{index}.jsonl") == 0
        assert Path(f"{index}.jsonl").read_text() == expected
        assert f"skipping line {index + 1}." in caplog.text


def test_progress_beyond_a_lost_line_is_kept_and_an_older_file_is_read_up_to_it(tmp_path):
    from trl_ext.jobs.collect import ProgressFile

    output, path = tmp_path / "out.jsonl", tmp_path / "out.progress.jsonl"
    progress = ProgressFile(output, ["x"])
    for text in "abc":
        progress.add([[text], []])
    damage(path, 2, DAMAGE["bad JSON"])
    progress = ProgressFile(output, ["x"])
    assert (progress.found, progress.saved_from(2), progress.saved_from(4)) == ([["a"], []], [], [["c"], []])
    older = [{"settings": ["x"]}, *({"solutions": [[text]]} for text in "abcd")]
    path.write_text("".join(json.dumps({"format": 1} | record) + "\n" for record in older))
    damage(path, 3, DAMAGE["bad JSON"])
    progress = ProgressFile(output, ["x"])
    assert (progress.found, progress.saved_from(2), progress.saved_from(3)) == ([["a"], ["b"]], [], [])
