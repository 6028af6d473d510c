"""The preflight's warnings are printed exactly once, whoever starts the run."""

import json
from pathlib import Path

import pytest

from trl_ext import Plugin
from trl_ext.cli import main
from trl_ext.testing import make_trainer, tiny_model

WARM_UP = "warmup_steps: 50\nlr_scheduler_type: linear\nmax_steps: 1\n"
PLUGIN = """
from trl_ext import Plugin

class Wary(Plugin):
    def setup(self, run):
        run.warn("a warning from setup")

    def end_step(self, run):
        run.warn("a warning from training")
"""


def count(caplog, text):
    return sum(text in message for message in caplog.messages)


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_command_gives_each_warning_once(recipe, caplog, command):
    tiny_model(max_position_embeddings=32).save_pretrained("project/model")
    rows = [json.dumps({"question": text, "answer": "y"}) for text in ("a", "b", "c", "d" * 31)]
    Path("project/long.jsonl").write_text("\n".join(rows))
    Path("project/wary.py").write_text(PLUGIN)
    data = "dataset_name: long.jsonl\neval_dataset_name: long.jsonl\neval_accuracy: true\n"
    assert main([command, recipe(f"{WARM_UP}{data}plugins: [wary.py:Wary]")]) == 0
    for text in ("Lower warmup_steps", "a warning from setup", "training prompts", "held-out prompts"):
        assert count(caplog, text) == 1, text
    assert count(caplog, "a warning from training") == (command == "train")


def test_the_trainer_gives_each_warning_once(caplog):
    class Wary(Plugin):
        def setup(self, run):
            run.warn("a warning from setup")

        def end_step(self, run):
            run.warn("a warning from training")

    make_trainer(["a", "b"], plugins=[Wary()], warmup_steps=50, max_steps=1, lr_scheduler_type="linear").train()
    for text in ("Lower warmup_steps", "a warning from setup", "a warning from training"):
        assert count(caplog, text) == 1, text


def test_eval_does_not_warn_of_a_warm_up_since_it_does_not_train(recipe, caplog):
    assert main(["eval", "project/model", "--recipe", recipe(f"{WARM_UP}eval_dataset_name: data.jsonl")]) == 0
    assert not count(caplog, "warmup_steps")
