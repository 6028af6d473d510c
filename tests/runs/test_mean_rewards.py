"""Mean rewards on held-out prompts, and comparisons by them or by pass@k."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.experiment import runner
from trl_ext.report import page_data
from trl_ext.runs import comparison, folder, statistics
from trl_ext.runs.folder import RunFolder
from trl_ext.training.evaluation import Evaluation, EvaluationSettings, print_summary

REWARDS = """
def judge(question, **_):
    return [-int(text[0]) - 0.5 for text in question]

def picky(question, **_):
    return [None if text[0] == "0" else float(text[0] == "1") for text in question]
"""


def evaluation(scores, weight=1.0, arguments=None, columns=None):
    """Of the one reward `judge`, with samples correct from 1."""
    verdicts = [[None if score is None else score >= 1 for score in row] for row in scores]
    totals = [[None if score is None else score * weight for score in row] for row in scores]
    judge = statistics.summarise_reward(scores, columns or {}) | {"weight": weight, "arguments": arguments or {}}
    rest = {"protocol": "same", "correctness_reward": "judge", "rewards": {"judge": judge}}
    rest["reward"] = statistics.summarise_reward(totals, columns or {})
    return statistics.summarise_accuracy(verdicts, [len(scores[0])], columns or {}) | rest


def test_each_prompt_counts_once_and_unscored_samples_not_at_all():
    reward = statistics.summarise_reward([[1, 3], [None, 8], [None, None]], {"level": [2, 10, 3]})
    assert (reward["overall"]["mean"], reward["overall"]["prompts"], reward["unscored"]) == (5, 2, 3)
    assert list(reward["by"]["level"]) == ["2", "10"]
    assert reward["by"]["level"]["10"] == {"prompts": 1, "mean": 8, "low": None, "high": None}


@pytest.mark.parametrize(
    ("scores", "cell"),
    [
        ([[0.5, 0.5]] * 30, "0.500 (no interval: constant)"),
        ([[-1e-5, -3e-5]], "-0.000020 (no interval: too few prompts)"),
        ([[0.1] * 3, [0.1] * 3, [0.0] * 3] * 10, "0.067 [0.0"),
    ],
)
def test_graded_rewards_are_shown_with_what_they_can_prove(scores, cell, capsys):
    summary = evaluation(scores)
    print_summary(summary)
    assert f"all judge {len(scores)} {cell}" in " ".join(capsys.readouterr().out.split())
    assert folder.is_evaluation_record(json.loads(json.dumps(summary | {"step": 0}, allow_nan=False)))


@pytest.mark.parametrize("wrong", [0, -1])
def test_verdicts_need_no_second_table(wrong, capsys):
    summary = evaluation([[1, wrong], [1, 1], [wrong, wrong]], weight=0.5)
    print_summary(summary)
    assert "judge" not in capsys.readouterr().out
    assert statistics.evaluation_metrics(summary)["held_out/reward"] == (1 + wrong) / 4
    if not wrong:
        assert summary["rewards"]["judge"]["overall"] == summary["overall"]["pass@1"] | {"prompts": 3}


def test_a_reward_that_scores_nothing_has_no_mean():
    summary = evaluation([[0.5], [2]])
    summary["rewards"]["silent"] = statistics.summarise_reward([[None], [None]], {}) | {"weight": 1}
    assert statistics.reward_table(summary)[1][-1] == ["all", "  silent", "0", "n/a"]
    assert "held_out/rewards/silent" not in statistics.evaluation_metrics(summary)


def test_training_reports_the_mean_of_rewards_that_never_reach_the_threshold(recipe, capsys):
    keys = "eval_dataset_name: data.jsonl\neval_accuracy: true\neval_samples: 2\neval_by: [answer]\nmax_steps: 1"
    path = recipe(f"reward_funcs: [rewards.py:judge, rewards.py:picky]\nreward_weights: [2, 3]\n{keys}")
    Path(path).with_name("rewards.py").write_text(REWARDS)
    assert main(["train", path]) == 0
    words = " ".join(capsys.readouterr().out.split())
    for part in (
        "all total 4 -3.250 (",
        "all judge 4 -2.000 (",
        "all picky 3 0.333 [",
        "answer = 2 total 1 0.000 (no interval",
    ):
        assert part in words
    assert "'picky' left 2 completions unscored" in words
    assert "Held-out mean reward: -3.250 at step 0, -3.250 after training" in words
    series = RunFolder(Path("out")).series
    assert (series["held_out/reward"], series["held_out/rewards/judge"]) == ({0: -3.25, 1: -3.25}, {0: -2, 1: -2})
    assert json.loads(Path("out/trainer_state.json").read_text())["log_history"][0]["held_out/reward"] == -3.25


def test_only_the_deciding_rewards_arguments_change_the_protocol():
    args = SimpleNamespace(generation_batch_size=8, world_size=1, temperature=1.0, use_vllm=False)
    scorer = SimpleNamespace(weights={"a": 1, "b": 1}, correctness_reward="b")
    given = [(), [{"k": 1}, {}], [{}, {"k": 1}], [{}, {"k": 2}]]
    bare, other, one, two = (
        Evaluation(EvaluationSettings(), args, [{"prompt": "p"}], a)._protocol(scorer) for a in given
    )
    assert bare == other
    assert len({bare, one, two}) == 3


# Comparisons


def made_up(root, name, scores_at, **terms):
    """Three runs of four steps. `scores_at` gives each prompt's scores from the step and the seed."""
    for seed in range(3):
        path = root / f"{name}-{seed}"
        about = {"seed": seed, "finished": True, "plugins": {name: {}}, "recipe": {"plugins": [name]}}
        evals = [evaluation(scores_at(step, seed), **terms) | {"step": step} for step in range(5)]
        costs = [{"step": s, "generated_tokens": 10 * s, "injected_tokens": 0, "seconds": s} for s in range(5)]
        folder.write_records(path / folder.RUN_FILE, [about])
        folder.write_records(path / folder.EVALS_FILE, evals)
        folder.write_records(
            path / folder.METRICS_FILE,
            [c | statistics.evaluation_metrics(e) for c, e in zip(costs, evals, strict=True)],
        )
    return folder.find_arms([str(root)])


def rising(rate, scale=1.0):
    return lambda step, seed: [[scale * (-10.1 - seed**2 / 7 + rate * step + d) for d in (-0.1, 0.1)]] * 20


@pytest.mark.parametrize(("scale", "cell"), [(1, "+4.000 ±"), (17_000, "+68000.000 ±"), (1e-5, "+0.000040 ±")])
def test_negative_rewards_are_compared_by_their_mean(tmp_path, scale, cell):
    made_up(tmp_path, "a", rising(1, scale))
    shown = page_data(made_up(tmp_path, "b", rising(2, scale)))["comparison"]
    base, other = shown["rows"]
    assert shown["headers"][2] == "mean reward"
    assert "held-out mean reward" in shown["note"]
    assert other[3].startswith(cell)
    assert other[3].endswith("better")
    assert (base[-1], other[-1]) == ("1.00×", "0.50×")


def test_pass_at_k_can_fall_while_pass_at_1_rises(tmp_path):
    made_up(tmp_path, "a", lambda step, seed: [[1, 0]] * (20 + 10 * step) + [[0, 0]] * (80 - 10 * step))
    found = made_up(tmp_path, "b", lambda step, seed: [[1, 1]] * (10 + 8 * step) + [[0, 0]] * (90 - 8 * step))
    assert comparison.choose_measure(found, None) == "pass@1"
    by_one, by_two = (comparison.compare_arms(found, measure=m)[1].differences["step"] for m in ("pass@1", "pass@2"))
    assert (by_one.mean, by_two.mean) == pytest.approx((0.12, -0.18))
    assert (comparison.judge_difference(by_one), comparison.judge_difference(by_two)) == ("better", "worse")
    assert comparison.compare_arms(found, measure="reward")[1].differences["step"] == pytest.approx(by_one)
    with pytest.raises(UsageError, match="Did you mean 'rewards/judge'"):
        comparison.choose_measure(found, "rewards/juge")


@pytest.mark.parametrize(
    ("first", "second", "default"),
    [
        ({}, {"weight": 2}, "rewards/judge"),
        ({"weight": 0}, {"weight": 0}, "rewards/judge"),
        ({}, {"arguments": {"k": 1}}, "pass@1"),
    ],
)
def test_totals_that_mean_something_else_are_not_compared(tmp_path, first, second, default):
    made_up(tmp_path, "a", rising(1), **first)
    found = made_up(tmp_path, "b", rising(1), **second)
    assert comparison.choose_measure(found, None) == default
    assert first == second or "weights or arguments" in comparison.why_incomparable(found, "reward")


def test_runs_without_mean_rewards_are_compared_as_before_and_lost_lines_do_no_harm(tmp_path):
    made_up(tmp_path, "a", rising(1))
    before = comparison.compare_arms(made_up(tmp_path, "b", rising(2)), measure="reward")[1]
    metrics, evals = tmp_path / "b-0" / folder.METRICS_FILE, tmp_path / "b-0" / folder.EVALS_FILE
    folder.write_records(metrics, folder.read_records(metrics)[:-1])
    assert (
        comparison.compare_arms(folder.find_arms([str(tmp_path)]), measure="reward")[1].final_score
        == before.final_score
    )
    for path in (metrics, evals):
        folder.write_records(
            path, [{k: v for k, v in line.items() if "reward" not in k} for line in folder.read_records(path)]
        )
    found = folder.find_arms([str(tmp_path)])
    assert comparison.choose_measure(found, None) == "pass@1"
    assert "fewer than two evaluations of mean reward" in comparison.why_incomparable(found, "reward")


def test_the_commands_take_the_measure_and_refuse_one_that_would_not_be_measured(recipe, tmp_path, monkeypatch, capsys):
    made_up(tmp_path / "runs", "a", rising(1))
    found, plans = made_up(tmp_path / "runs", "b", rising(2)), []
    monkeypatch.setattr(runner, "run_comparison", lambda *given: plans.append(given) or found)
    command = ["compare", recipe(), "--against", "vade"]
    for flags, message in [("--by accuracy", "must be pass@K"), ("--by pass@8 --eval_samples 4", "Add 8 to eval_k")]:
        assert main([*command, *flags.split()]) == 2
        assert message in capsys.readouterr().err
    assert not plans
    for flags, header in [([], "seeds mean reward per"), (["--by", "pass@2"], "seeds pass@2 per")]:
        assert main([*command, *flags]) == 0
        assert header in " ".join(capsys.readouterr().out.split())
    assert main(["report", "runs", "--by", "rewards/judge"]) == 0
    assert '"seeds","mean judge"' in Path("runs/report.html").read_text(encoding="utf-8")
