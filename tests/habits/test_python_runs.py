"""Runs from Python are evaluated, compared and reported on like runs from a recipe."""

import json
from pathlib import Path

import datasets
import pytest
import trl

from trl_ext import GRPOTrainer, UsageError
from trl_ext.cli import main
from trl_ext.report import page_data
from trl_ext.report.stock_runs import find_report_arms
from trl_ext.runs.folder import RunFolder
from trl_ext.testing import make_trainer
from trl_ext.utils.imports import load_object

ROWS = datasets.Dataset.from_list([{"prompt": f"{i}+{i}=", "answer": str(2 * i), "odd": i % 2} for i in range(4)])
SETTINGS = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 4, "max_steps": 3}
SETTINGS |= {"learning_rate": 1e-2, "save_strategy": "no", "use_cpu": True, "bf16": False, "temperature": 0.9}


@pytest.fixture
def train(recipe):
    """Trains from Python, with the model and the reward of the `recipe` fixture."""

    def run(output, seed=42, reward=None, trainer_class=GRPOTrainer, **arguments):
        trainer = trainer_class(
            "project/model",
            reward_funcs=reward or load_object("project/rewards.py:first_token"),
            args=trl.GRPOConfig(output_dir=output, seed=seed, logging_steps=1, **SETTINGS),
            train_dataset=ROWS,
            eval_dataset=ROWS,
            **arguments,
        )
        trainer.train()
        trainer.save_model()
        return trainer

    return run


def test_held_out_accuracy_is_that_of_the_same_recipe(train, recipe, capsys):
    keys = {"eval_every": 2, "eval_samples": 4, "eval_k": [1, 3], "eval_by": ["odd"], "eval_limit": 3}
    train("python", **keys)
    assert "Held-out pass@1" in capsys.readouterr().out
    ROWS.to_json("rows.jsonl")
    data = "dataset_name: rows.jsonl\neval_dataset_name: rows.jsonl\nprompt_column: prompt\ntemperature: 0.9\n"
    assert main(["train", recipe(data + "".join(f"{key}: {value}\n" for key, value in keys.items()))]) == 0
    ours = RunFolder(Path("python")).evals
    assert [summary["step"] for summary in ours] == [0, 2, 3]
    assert ours == RunFolder(Path("out")).evals


def test_eval_measures_the_run_again_from_its_folder(train, capsys):
    train("run", eval_accuracy=True, eval_samples=4, eval_batch_size=8)
    recorded, _ = RunFolder(Path("run")).evals[-1], capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) | {"step": 3} == recorded | {"format": 1}
    assert main(["eval", "run", "--json", "--eval_samples", "2"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 2


def test_eval_says_what_to_name_if_the_script_defined_the_reward(train, capsys):
    train("run", reward=lambda completions, **_: [1.0] * len(completions), eval_accuracy=True)
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["step"] == 3
    assert "Give --reward_funcs" in err
    assert "the run's own evaluation at step 3" in err
    assert main(["eval", "run", "--eval_samples", "2"]) == 2
    assert main(["eval", "run", "--json", "--reward_funcs", "project/rewards.py:first_token"]) == 0
    assert json.loads(capsys.readouterr().out)["overall"]["pass@1"]["mean"] < 1


def test_compare_and_report_group_the_runs_by_their_settings(train, capsys):
    for seed in (1, 2):
        train(f"runs/plain-{seed}", seed, eval_accuracy=True)
        train(f"runs/rloo-{seed}", seed, eval_accuracy=True, plugins=["rloo"])
    capsys.readouterr()
    assert main(["compare", "runs"]) == 0
    printed, data = capsys.readouterr().out, page_data(find_report_arms(["runs"]))
    assert [(arm["name"], len(arm["runs"])) for arm in data["arms"]] == [("plain GRPO", 2), ("rloo", 2)]
    assert data["comparison"]["conclusion"][0] in printed
    assert main(["compare", *map(str, sorted(Path("runs").iterdir()))]) == 0
    assert data["comparison"]["conclusion"][0] in capsys.readouterr().out
    assert main(["compare", "runs/plain-1", "runs/plain-2"]) == 2


def test_report_takes_stock_runs_alone_and_beside_others(train):
    stock = train("runs/stock", trainer_class=trl.GRPOTrainer)
    stock.save_state()
    train("runs/ours", plugins=["rloo"])
    for path, names in [
        ("runs", ["rloo", "stock"]),
        ("runs/stock", ["stock"]),
        ("runs/stock/trainer_state.json", ["stock"]),
    ]:
        arms = page_data(find_report_arms([path]))["arms"]
        assert [arm["name"] for arm in arms] == names
        rewards = [log["reward"] for log in stock.state.log_history[:3]]
        assert arms[-1]["curves"]["reward"]["mean"] == pytest.approx(rewards, rel=1e-4)
        assert main(["report", path]) == 0
    assert Path("runs/stock/report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eval_accuracy": True}, "needs one dataset as eval_dataset"),
        ({"eval_accuracy": True, "eval_dataset": {"a": ROWS}}, "needs one dataset as eval_dataset"),
        ({"eval_accuracy": True, "eval_dataset": ROWS.select([])}, "eval_dataset is empty"),
        ({"eval_every": 2.5, "eval_dataset": ROWS}, "eval_every.*number of steps"),
        ({"eval_accuracy": True, "eval_samples": 0, "eval_dataset": ROWS}, "eval_samples"),
        ({"eval_samples": 4, "eval_dataset": ROWS}, "Pass eval_accuracy=True too"),
    ],
)
def test_a_bad_eval_argument_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(["a"], **arguments)


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ("RLOOConfig", r'plugins=\["rloo"\]'),
        ("DistillationConfig", r'plugins=\["on-policy-distillation"\]'),
        ("AsyncGRPOConfig", "generate_ahead=True"),
        ("DPOConfig", r"Use trl.GRPOConfig\.$"),
    ],
)
def test_another_trainers_config_gets_a_message_that_names_what_to_use(tmp_path, config, advice):
    args = getattr(trl, config)(output_dir=str(tmp_path), use_cpu=True, bf16=False)
    with pytest.raises(UsageError, match=f"{config}.*{advice}"):
        GRPOTrainer("no/such-model", print, args)
