"""What a comparison says first, which arm is its baseline, and the intervals in its table."""

import re

import numpy as np
import pytest
from scipy import stats

from tests.helpers.made_up_runs import write_run, write_runs
from trl_ext.cli import main
from trl_ext.experiment import runner
from trl_ext.report import page_data
from trl_ext.runs import comparison, folder
from trl_ext.runs.folder import Arm


def compared(root):
    return page_data(folder.find_arms([str(root)]))["comparison"]


@pytest.mark.parametrize(
    ("plain", "edge", "headline", "detail"),
    [
        ([0], [0.785], "edge leads plain GRPO, but you cannot tell from one seed which", "Run 3 seeds"),
        ([0, 0, 0], [0.785], "edge leads plain GRPO, but you cannot tell from one seed which", "Run 3 seeds"),
        ([0], [0], "plain GRPO ties with edge, but you cannot tell from one seed", "0.000 against 0.000"),
        ([0, 0], [0.7, 0.8], "edge leads plain GRPO, but you cannot tell from 2 seeds", "[-1.000, +1.000]. Run 3 "),
        ([0.5, 0], [0.1, 0.8], "edge leads plain GRPO, but you cannot tell from 2 seeds", "Run 5 seeds of each or"),
        ([0] * 3, [0.7, 0.8, 0.75], "edge leads plain GRPO, and at equal steps it is better with 95%", "+0.750 ±"),
        ([0.7, 0.8, 0.75], [0] * 3, "plain GRPO leads edge, and at equal steps it is better with 95%", "+0.750 ±"),
        ([0.5] * 5, [0.45, 0.55, 0.5, 0.48, 0.53], "edge leads plain GRPO, with no clear difference", "even 30 seeds"),
    ],
)
def test_the_conclusion_names_the_leader_and_how_sure_that_is(tmp_path, plain, edge, headline, detail):
    write_runs(tmp_path, plain=plain, edge=edge)
    first, second = compared(tmp_path)["conclusion"]
    assert first.startswith(headline)
    assert detail in second


def test_a_lead_over_the_baseline_is_not_passed_off_as_one_over_the_runner_up(tmp_path):
    write_runs(tmp_path, plain=[0] * 3, edge=[0.7, 0.8, 0.75], luffy=[0.7, 0.7, 0.7], vade=[0.1] * 3)
    first, _, second = compared(tmp_path)["conclusion"]
    assert first == "edge leads plain GRPO, and at equal steps it is better with 95% confidence."
    assert second.startswith("edge leads luffy, but you cannot tell from 3 seeds")


def test_a_lead_from_training_longer_is_not_called_better(tmp_path):
    write_runs(tmp_path, plain=[0.5] * 3)
    for seed in range(3):
        write_run(tmp_path / f"slow-{seed}", seed, ["slow"], 0.6, steps=12)
    assert "leads plain GRPO, but at equal steps it is worse" in compared(tmp_path)["conclusion"][0]


def test_one_recipe_has_no_leader(tmp_path):
    write_runs(tmp_path, edge=[0.7])
    assert compared(tmp_path)["conclusion"] == ["With edge, held-out pass@1 went from 0.000 to 0.700."]


def test_the_advised_number_of_seeds_shows_the_gap_about_four_times_in_five(tmp_path):
    finals = [0.5, 0.6, 0.7]
    write_runs(tmp_path, plain=[0.5] * 3, edge=finals)
    advised = int(re.search(r"Run (\d+) seeds", compared(tmp_path)["conclusion"][1])[1])

    def power(seeds):
        gaps = np.random.default_rng(0).normal(0.1, 0.1, (4000, seeds))
        return np.mean(stats.ttest_1samp(gaps, 0, axis=1).pvalue < 0.05 / 3)

    assert power(advised - 2) < 0.8 < power(advised)


def test_the_baseline_is_the_run_without_plugins_that_the_others_add_plugins_to(tmp_path):
    write_run(tmp_path / "a", 0, ["edge"], 0.7, learning_rate=2)
    write_run(tmp_path / "b", 0, [], 0.1, learning_rate=1)
    write_run(tmp_path / "c", 0, [], 0.2, learning_rate=2)
    for paths in ([tmp_path], sorted(tmp_path.iterdir())):
        found = folder.find_arms([str(path) for path in paths])
        assert [arm.name for arm in found] == ["plain GRPO", "edge", "plain GRPO, learning_rate=1"]


def test_runs_that_cannot_be_compared_are_named_and_the_rest_are_compared(tmp_path):
    write_run(tmp_path / "a-trial", 0, [], 0, steps=1, evaluated=False)
    write_run(tmp_path / "live", 1, ["edge"], 0.1, finished=False)
    write_runs(tmp_path, plain=[0], edge=[0.7])
    shown = compared(tmp_path)
    assert [row[:2] for row in shown["rows"]] == [["plain GRPO", "1"], ["edge", "1"]]
    assert shown["conclusion"][-1].endswith(": plain GRPO, max_steps=1, seed 0; edge, seed 1.")


def test_an_interval_over_prompts_is_shown_only_if_every_run_has_one(tmp_path):
    write_runs(tmp_path, edge=[0.5, 0.7])
    paths = [tmp_path / f"edge-{seed}" / folder.EVALS_FILE for seed in range(2)]

    def shown(*bounds):
        for path, (low, high) in zip(paths, bounds, strict=True):
            *earlier, last = folder.read_records(path)
            last["overall"]["pass@1"] |= {"low": low, "high": high}
            folder.write_records(path, [*earlier, last])
        data = page_data(folder.find_arms([str(tmp_path)]))
        return data["comparison"]["rows"][0][2], data["arms"][0]["curves"]["held_out/pass@1"]["prompts_high"][-1]

    assert shown((0.4, 0.7), (0.6, 0.9)) == ("0.600\n[0.500, 0.800]", 0.8)
    assert shown((None, None), (None, None)) == ("0.600", None)


def test_a_difference_in_a_graded_reward_stays_within_the_scores_that_were_seen(tmp_path):
    write_runs(tmp_path, plain=[0, 0], edge=[0.2, 0.8])
    for path in tmp_path.glob(f"*/{folder.EVALS_FILE}"):
        evals = folder.read_records(path)
        for summary in evals:
            overall = {"prompts": 200, "mean": 10 * summary["overall"]["pass@1"]["mean"], "low": None, "high": None}
            summary["reward"] = {"overall": overall, "least": 0, "most": 10, "graded": True}
        folder.write_records(path, evals)
    _, (_, edge) = comparison.comparison_table(
        comparison.compare_arms(folder.find_arms([str(tmp_path)]), measure="reward")
    )
    assert edge[2:4] == ["5.000", "+5.000 [-10.000, +10.000]\ncannot tell from 2 seeds"]


def test_compare_prints_the_conclusion_first_with_plain_grpo_as_the_baseline(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    write_runs(tmp_path / "runs", plain=[0, 0], vade=[0.7, 0.8])
    plain, vade = folder.find_arms([str(tmp_path / "runs")])
    monkeypatch.setattr(runner, "run_comparison", lambda *_: [Arm("vade\x1b[2J", vade.runs), plain])
    assert main(["compare", recipe("plugins: [vade]"), "--against", "none", "--output_dir", "my runs"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert words.startswith(r"vade\x1b[2J leads plain GRPO, but you cannot tell from 2 seeds which is better.")
    assert "plain GRPO 2 0.000 baseline" in words
    assert all(figure in words for figure in ("[0.000,", "0.018]", "+0.750"))  # none is broken across lines
    assert "plain GRPO 400 0 4" in words
    assert words.endswith("trl-ext report 'my runs/compare'")


def test_a_key_in_an_older_run_folder_does_not_reach_the_report(tmp_path):
    plugins = [{"critique": {"api_key": "hunter2-plugin"}}]
    write_run(tmp_path / "a", 0, [], 0)
    write_run(tmp_path / "b", 0, [], 0, judge={"api_key": "hunter2-judge"})
    write_run(tmp_path / "c/run", 0, ["critique"], 0)
    (about,) = folder.read_records(tmp_path / "c/run" / folder.RUN_FILE)
    finding = {"plugin": "critique", "name": "odd", "evidence": "", "advice": "", "setting": "api_key", "value": None}
    about |= {"recipe": {"plugins": plugins}, "findings": [finding | {"evidence": str(plugins), "grave": True}]}
    folder.write_records(tmp_path / "c/run" / folder.RUN_FILE, [about])
    folder.write_records(
        tmp_path / "c" / folder.COMPARISON_FILE,
        [{"arms": [{"name": "critique: {api_key: hunter2-name}", "runs": ["run"]}]}],
    )
    shown = page_data(folder.find_arms([str(tmp_path)]))
    assert "odd" in [entry["name"] for entry in shown["findings"]]
    assert "hunter2" not in str(shown)


def test_a_key_in_a_set_of_plugins_is_not_part_of_its_name(recipe, tmp_path, monkeypatch):
    write_runs(tmp_path / "runs", plain=[0, 0], vade=[0.7, 0.8])
    plans = []
    monkeypatch.setattr(
        runner, "run_comparison", lambda given, *_: plans.extend(given) or folder.find_arms([str(tmp_path / "runs")])
    )
    assert main(["compare", recipe(), "--against", "critique: {api_key: hunter2-name}"]) == 0
    assert plans[1].name == "critique: {api_key: <secret>}"
    assert "hunter2-name" in str(plans[1].values)
