"""However a run is started, it keeps out of a live run's folder, and replaces no other run unasked."""

import errno
import fcntl
import json
import os
from pathlib import Path

import pytest

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.testing import make_trainer
from trl_ext.testing.training import starts_with_answer
from trl_ext.utils.locks import hold_lock

MIXED = {"a": ["y", "n", "n", "n"]}
SAVING = {"save_strategy": "steps", "save_steps": 1}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_live_run_from_python_keeps_out_the_command_and_another_trainer(recipe, capsys):
    path, statuses = recipe(), []

    def intruding(trainer_state, **columns):
        if trainer_state.global_step == 1:
            before = contents("out")
            statuses.append(main(["train", path, "--overwrite_output_dir"]))
            with pytest.raises(UsageError, match="still running"):
                make_trainer(MIXED, output_dir="out").train(resume_from_checkpoint=True)
            assert contents("out") == before
        return starts_with_answer(**columns)

    make_trainer(MIXED, output_dir="out", reward_funcs=intruding, max_steps=2, **SAVING).train()
    assert statuses == [2]
    assert "still running" in capsys.readouterr().err
    assert main(["check", path, "--overwrite_output_dir"]) == 0


def test_the_class_replaces_another_run_only_if_asked_and_then_wholly(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    make_trainer(MIXED, output_dir=a, seed=1, **SAVING).train()
    first = make_trainer(MIXED, output_dir=str(b), max_steps=3, log_completions=True, **SAVING)
    first.train()
    before = contents(b)
    for trainer in (make_trainer(MIXED, output_dir=b), first):
        for resume in (None, a / "checkpoint-1"):
            with pytest.raises(UsageError, match="holds an earlier run"):
                trainer.train(resume_from_checkpoint=resume)
    assert contents(b) == before
    make_trainer(MIXED, output_dir=b, seed=1, max_steps=2, overwrite_output_dir=True, **SAVING).train(
        a / "checkpoint-1"
    )
    assert [path.name for path in (*b.glob("checkpoint*"), *b.glob("completions/*"))] == ["checkpoint-2"]
    assert json.loads((b / "run.json").read_text())["seed"] == 1


def test_a_failed_start_blocks_nothing_and_a_trainer_that_saved_no_weights_may_train_again(tmp_path):
    with pytest.raises(Exception, match="division by zero"):
        make_trainer(MIXED, output_dir=tmp_path, reward_funcs=lambda **_: 1 / 0).train()
    assert (tmp_path / "run.json").exists()
    trainer = make_trainer(MIXED, output_dir=tmp_path)
    trainer.train()
    trainer.train()
    with pytest.raises(UsageError, match="holds an earlier run"):
        make_trainer(MIXED, output_dir=tmp_path).train()


def test_the_command_resumes_into_no_other_runs_folder(recipe, capsys):
    path = recipe("save_strategy: steps\nmax_steps: 1")
    assert main(["train", path, "--output_dir", "a"]) == main(["train", path]) == 0
    before = contents("out")
    for command in ("check", "train"):
        assert main([command, path, "--resume_from_checkpoint", "a/checkpoint-1"]) == 2
        assert "not one of its checkpoints" in capsys.readouterr().err
    assert contents("out") == before
    Path("latest").symlink_to("out/checkpoint-1")
    assert main(["check", path, "--resume_from_checkpoint", "latest"]) == 0


def test_a_forked_child_that_leaves_the_block_does_not_free_the_lock(tmp_path):
    parent, lock = os.getpid(), tmp_path / "lock"
    try:
        with hold_lock(lock, ""):
            if child := os.fork():
                os.waitpid(child, 0)
                with pytest.raises(UsageError, match="taken"), hold_lock(lock, "taken"):
                    pass
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert not lock.exists()


def test_without_locks_the_work_goes_on(tmp_path, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "not supported")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with hold_lock(tmp_path / "lock", ""), hold_lock(tmp_path / "lock", ""):
        assert "Cannot lock" in caplog.text
