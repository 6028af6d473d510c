"""Signals, kills and broken checkpoints."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from safetensors.torch import load_file

from trl_ext import UsageError
from trl_ext.checkpoint import manifest
from trl_ext.testing import make_trainer, tiny_model, weights


def third(completion_ids, **_):
    return [float(ids[0] % 3 == 0) for ids in completion_ids]


def trainer(folder, **settings):
    defaults = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 0.01, "max_completion_length": 4}
    defaults |= {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1, "reward_funcs": third}
    return make_trainer([f"q{i}" for i in range(5)], **(defaults | {"plugins": ["vade"]} | settings))


class Sends(transformers.TrainerCallback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            signal.raise_signal(self.number)


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_weights(request):
    runs = [] if request.config.getoption("all") else ["one-turn", "teacher"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.reliability.kills", "2", *runs], cwd=Path(__file__).parents[2], check=True
    )


def test_a_checkpoint_that_lacks_any_part_is_skipped_and_named(tmp_path, caplog):
    whole = trainer(tmp_path / "whole", max_steps=3)
    whole.train()
    newest = tmp_path / "whole" / "checkpoint-3"
    for file in [path.relative_to(newest) for path in newest.rglob("*")]:
        for damage in ("removed", "cut") if (newest / file).is_file() else ("removed",):
            copy = shutil.copytree(newest, tmp_path / "copy", dirs_exist_ok=True)
            assert manifest.verify_checkpoint(copy) is None
            if damage == "cut":
                os.truncate(copy / file, 5)
            else:
                (copy / file).rename(tmp_path / f"gone-{file.name}")
            assert manifest.verify_checkpoint(copy), (file, damage)
    (newest / "optimizer.pt").unlink()
    with pytest.raises(UsageError, match=r"has no optimizer\.pt"):
        trainer(tmp_path / "whole").train(resume_from_checkpoint=newest)
    resumed = trainer(tmp_path / "whole", max_steps=3)
    resumed.train(resume_from_checkpoint=True)
    assert "checkpoint-3 is not intact: it has no optimizer.pt. Resuming from checkpoint-2" in caplog.text
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_the_last_good_checkpoint_outlives_a_save_that_fails(tmp_path, monkeypatch):
    trainer(tmp_path, max_steps=1).train()
    (tmp_path / "checkpoint-9").mkdir()  # broken, and newer by its number
    seal = manifest.write_manifest
    monkeypatch.setattr(
        manifest, "write_manifest", lambda folder: 1 / 0 if folder.name == "checkpoint-3" else seal(folder)
    )
    with pytest.raises(ZeroDivisionError):
        trainer(tmp_path, save_total_limit=1).train(resume_from_checkpoint=True)
    assert [path.name for path in manifest.list_checkpoints(tmp_path) if not manifest.verify_checkpoint(path)] == [
        "checkpoint-2"
    ]


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_and_exits(tmp_path, number, ending):
    before = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    whole, resumed = (trainer(home, save_strategy="no", num_iterations=2) for home in (tmp_path / "whole", tmp_path))
    stopped = trainer(tmp_path, save_strategy="no", num_iterations=2, callbacks=[Sends(number, 3)])
    with pytest.raises(ending):
        stopped.train()
    assert signal.signal(number, before) in (signal.default_int_handler, signal.SIG_DFL)
    assert [path.name for path in manifest.list_checkpoints(tmp_path)] == ["checkpoint-3"]
    whole.train()
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("step", [3, 4])  # an epoch has two steps
@pytest.mark.parametrize(("evaluating", "saving"), [("steps", "steps"), ("steps", "best"), ("epoch", "epoch")])
def test_a_signals_checkpoint_survives_the_keeping_of_the_best_model(tmp_path, step, evaluating, saving):
    settings = {"eval_strategy": evaluating, "eval_steps": 1, "save_strategy": saving, "save_total_limit": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_reward", "max_steps": 6, "fast": False}
    settings |= {"eval_dataset": datasets.Dataset.from_dict({"prompt": ["x", "y"]})}
    whole = trainer(tmp_path / "whole", **settings)
    whole.train()
    with pytest.raises(SystemExit):
        trainer(tmp_path / "broken", callbacks=[Sends(signal.SIGTERM, step)], **settings).train()
    assert manifest.list_checkpoints(tmp_path / "broken")[0].name == f"checkpoint-{step}"
    resumed = trainer(tmp_path / "broken", **settings)
    resumed.train(resume_from_checkpoint=True)
    rewards = [
        [entry["eval_reward"] for entry in run.state.log_history if "eval_reward" in entry] for run in (whole, resumed)
    ]
    assert rewards[0] == rewards[1]
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_checkpoint_that_was_slimmed_down_ages_out_like_any_other(tmp_path):
    trainer(tmp_path, max_steps=2).train()
    (tmp_path / "checkpoint-1" / "optimizer.pt").unlink()
    trainer(tmp_path, max_steps=3, save_total_limit=3).train(resume_from_checkpoint=True)
    assert len(manifest.list_checkpoints(tmp_path)) == 3


def test_a_reward_can_still_end_a_child_process(tmp_path):
    endings = []

    def runs_code(completions, **_):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(20)))
        child.start()
        started.wait(20)
        child.terminate()
        child.join()
        endings.append(child.exitcode)
        return [0.0] * len(completions)

    trainer(tmp_path, max_steps=1, reward_funcs=runs_code).train()
    assert endings == [-signal.SIGTERM]


def test_weights_that_are_saved_under_other_names_are_resumed(tmp_path):
    """transformers saves Mixtral's experts as they were published, and its trainer would not load them again."""

    def mixtral(folder):
        return trainer(folder, model=tiny_model("mixtral", num_local_experts=2), max_steps=2)

    whole, resumed = mixtral(tmp_path / "whole"), mixtral(tmp_path / "resumed")
    whole.train()
    assert load_file(tmp_path / "whole/checkpoint-1/model.safetensors").keys() != whole.model.state_dict().keys()
    resumed.train(resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1")
    assert torch.equal(weights(resumed.model), weights(whole.model))
