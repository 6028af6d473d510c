"""The RLoop example, on a tiny model."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from trl_ext.cli import main
from trl_ext.testing import tiny_model, weights

SCRIPT = Path(__file__).parents[2] / "examples" / "rloop" / "rloop.py"
SIZES = ["--steps", "2", "--checkpoints", "2", "--samples", "16", "--max_correct", "15", "--learning_rate", "1e-4"]
ONE_EASY_PROMPT = """
def first_token(completions, prompts, **_):
    return [float("0+0=" in str(prompt) or len(str(text)) % 2) for text, prompt in zip(completions, prompts)]
"""
LONG_ENOUGH_TO_END = "max_completion_length: 48\n"


def loaded(folder):
    return weights(transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.fixture
def rloop(monkeypatch):
    """Runs the loop, with its stages in this process."""
    example = runpy.run_path(str(SCRIPT))

    def python(*arguments):
        words = list(map(str, arguments))
        if words[:2] == ["-m", "trl_ext"]:
            assert main(words[2:]) == 0
        else:
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0])

    monkeypatch.setitem(example["loop"].__globals__, "python", python)
    return lambda *argv: example["loop"](example["read_options"](list(argv)))


@pytest.mark.long
@pytest.mark.parametrize("chat", ["", "system_prompt: Add."])
def test_each_iteration_teaches_what_rl_found_to_the_model_that_it_began_from(recipe, rloop, chat):
    path = recipe(LONG_ENOUGH_TO_END + chat)
    Path(path).with_name("rewards.py").write_text(ONE_EASY_PROMPT)
    assert rloop(path, "project/model", "--iterations", "2", *SIZES) == "runs/rloop/iteration-2/model"
    start = weights(tiny_model())
    for folder in (Path("runs/rloop/iteration-1"), Path("runs/rloop/iteration-2")):
        kept = (folder / "kept.jsonl").read_text().splitlines()
        assert len(set(kept)) == len(kept) > 0
        assert all(isinstance(json.loads(line)["completion"], list if chat else str) for line in kept)
        taught = loaded(folder / "model")
        assert 0 < torch.dist(taught, start) < torch.dist(taught, loaded(folder / "rl")) / 5
        start = taught
    second_run = json.loads(Path("runs/rloop/iteration-2/rl/run.json").read_text())
    assert second_run["recipe"]["model_name_or_path"].endswith("iteration-1/model")


@pytest.mark.long
def test_it_stops_cleanly_when_nothing_is_kept(recipe):
    path = recipe()
    Path(path).with_name("rewards.py").write_text("def first_token(prompts, **_): return [0] * len(prompts)")
    command = [sys.executable, SCRIPT, path, "project/model", "--steps", "1", "--checkpoints", "1"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "RLoop stops in iteration 1" in printed
    assert printed.endswith("The final model is project/model\n")
    assert not Path("runs/rloop/iteration-2").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--steps", "5"], "a multiple of"), (["--samples", "0"], "above 0"), (["--output_dir", "."], "exists already")],
)
def test_bad_options_are_refused_before_any_training(rloop, capsys, flags, words):
    with pytest.raises(SystemExit):
        rloop("recipe.yaml", "model", *flags)
    assert words in capsys.readouterr().err
