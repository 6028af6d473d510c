"""Commands that meet a live or an earlier run, and signals to commands that hang. Each runs in a forked process."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from trl_ext.checkpoint import manifest
from trl_ext.cli import main
from trl_ext.experiment import runner
from trl_ext.jobs.job import Job
from trl_ext.runs.folder import RunFolder

FORK = multiprocessing.get_context("fork")
WAITS = """
import os, pathlib, time, traceback

def first_token(completion_ids, **_):
    in_the_trainer = any(frame.name == "_calculate_rewards" for frame in traceback.extract_stack())  # not in a check
    if in_the_trainer and not os.path.exists("pids"):
        {prepare}
        pathlib.Path("pids.new").write_text(" ".join(map(str, pids)))
        os.rename("pids.new", "pids")
        {wait}
    return [float(ids[0] % 2) for ids in completion_ids]
"""
UNTIL_TOLD = 'while not os.path.exists("go"): time.sleep(0.02)'
WITH_A_CHILD = "pids = [os.getpid(), os.fork() or time.sleep(60) or os._exit(0)]"
COMPARED = "eval_dataset_name: data.jsonl\nuse_cpu: true\nplugins: [vade]\neval_samples: 1\nmax_steps: 2\n"


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def waiting(recipe):
    """Starts a command, and returns it once its reward function waits, with the ids of the processes that do."""
    started = []

    def start(command, prepare="pids = [os.getpid()]", wait=UNTIL_TOLD, target=lambda words: sys.exit(main(words))):
        Path("project/waits.py").write_text(WAITS.format(prepare=prepare, wait=wait))
        Path("project/working.yaml").write_text(Path("project/working.yaml").read_text().replace("rewards.", "waits."))
        process = FORK.Process(target=target, args=(command,))
        process.start()
        started.append(psutil.Process(process.pid))
        until(lambda: Path("pids").exists() or not process.is_alive())
        pids = [int(pid) for pid in Path("pids").read_text().split()]
        started.extend(map(psutil.Process, pids))
        return process, pids

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def ending(process, seconds=60):
    until(lambda: not process.is_alive(), seconds)
    return process.exitcode


def test_a_live_runs_folder_is_refused_and_a_killed_ones_is_not(recipe, waiting, capsys, monkeypatch):
    path = recipe("save_strategy: steps\nmax_steps: 1")
    assert main(["train", path, "--output_dir", "other"]) == 0
    shutil.copytree("other/checkpoint-1", "out/checkpoint-1")
    live = ["train", path, "--max_steps", "2", "--resume_from_checkpoint"]
    process, (_, child) = waiting(live, WITH_A_CHILD)
    before = contents("out")
    with monkeypatch.context() as patch:
        patch.setattr(Job, "build_trainer", lambda _: pytest.fail("the weights were loaded"))
        for flags in ([], ["--resume_from_checkpoint"], ["--overwrite_output_dir"]):
            assert main(["train", path, *flags]) == 2
            assert "still running" in capsys.readouterr().err
    assert contents("out") == before
    process.kill()
    ending(process)
    assert is_alive(child)
    assert main(live) == 0
    assert not list(Path("out").glob("*lock*"))


def test_a_second_collect_onto_one_output_is_refused(recipe, waiting, capsys):
    command = ["collect", "project/model", "--recipe", recipe(), "-o", "found.jsonl", "--samples", "2"]
    process, _ = waiting(command)
    assert main(command) == 2
    assert "Another trl-ext collect" in capsys.readouterr().err
    process.kill()
    ending(process)
    assert main(command) == 0
    assert [path.name for path in Path().glob("found*")] == ["found.jsonl"]


@pytest.mark.parametrize("flags", [["--overwrite_output_dir"], ["--resume_from_checkpoint", "out/checkpoint-1"]])
def test_a_run_that_fails_at_its_first_step_loses_nothing(recipe, caplog, flags):
    path = recipe("save_strategy: steps\nsave_steps: 1\nmax_steps: 2\neval_dataset_name: data.jsonl\neval_every: 9")
    assert main(["train", path]) == 0
    before = contents("out")
    Path("fails.py").write_text(
        "from trl_ext import Plugin, UsageError\n"
        "class Fails(Plugin):\n"
        "    def shape_advantages(self): raise UsageError('at the first step')"
    )
    assert main(["train", path, "--plugins", "fails.py:Fails", *flags]) == 2
    assert contents("out") == before
    assert ("checkpoint-2 is not the checkpoint" in caplog.text) == (len(flags) == 2)


def test_at_no_moment_of_an_overwrite_are_two_runs_mixed(recipe, monkeypatch):
    path = recipe("save_strategy: steps\nsave_steps: 1\nmax_steps: 2")
    assert main(["train", path]) == 0
    old, moments = contents("out"), []

    def look():
        """What a kill at this moment would leave: of which run each file is that a resume or a report would read."""
        now = contents("out")
        whole = [folder for folder in manifest.list_checkpoints(Path("out")) if not manifest.verify_checkpoint(folder)]
        for folder in whole:
            assert folder / manifest.MANIFEST_NAME in now  # without it, it would pass for a checkpoint of stock TRL
            assert {Path("out/run.json"), Path("out/metrics.jsonl")} <= now.keys()
        read = [Path("out/run.json"), Path("out/metrics.jsonl"), *(folder / "rng_state.pth" for folder in whole)]
        moments.append({now[file] == old.get(file) for file in read if file in now})
        if Path("out/run.json") in now and RunFolder(Path("out")).metadata["finished"]:
            assert Path("out/model.safetensors") in now

    def then_look(change):
        return lambda *args, **kwargs: (change(*args, **kwargs), look())[0]

    with monkeypatch.context() as patch:
        for name in ("unlink", "rename", "replace"):
            patch.setattr(os, name, then_look(getattr(os, name)))
        assert main(["train", path, "--overwrite_output_dir", "--seed", "1", "--max_steps", "1"]) == 0
    assert {frozenset(moment) for moment in moments} == {frozenset([True]), frozenset(), frozenset([False])}
    assert [folder.name for folder in Path("out").glob("*checkpoint*")] == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("wait", "status"), [("time.sleep(600)", 143), ("sum(range(10**15))", -signal.SIGKILL)], ids=["python", "native"]
)
def test_a_second_sigterm_ends_a_run_whose_reward_hangs(recipe, waiting, wait, status):
    process, _ = waiting(["train", recipe()], wait=wait)
    for _ in range(2):
        assert process.is_alive()
        process.terminate()
        process.join(2)
    assert ending(process, 20) == status


def test_a_launchers_echo_still_gives_the_checkpoint_though_it_is_handled_late(recipe, waiting):
    native = "time.sleep(0.15); import ctypes; libc = ctypes.PyDLL(None); [*map(libc.usleep, [750_000] * 3)]"
    process, _ = waiting(["train", recipe()], wait=native)
    process.terminate()
    time.sleep(0.3)
    process.terminate()
    assert ending(process) == 143
    assert manifest.verify_checkpoint(Path("out/checkpoint-1")) is None


@pytest.mark.slow
def test_a_stopped_comparison_saves_and_starts_a_damaged_run_afresh(recipe, waiting, monkeypatch, capsys):
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: FORK)  # which saves importing TRL again
    work = runner._run_in_child  # a new interpreter would start without its parent's handler
    monkeypatch.setattr(
        runner, "_run_in_child", lambda *task: (signal.signal(signal.SIGTERM, signal.SIG_DFL), work(*task))
    )
    command = ["compare", recipe(COMPARED), "--seeds", "2"]
    process, (child,) = waiting(command)
    process.terminate()
    process.join(1)
    Path("go").touch()
    assert ending(process) == 143
    assert not is_alive(child)
    (saved,) = Path("out").rglob("checkpoint-1/model.safetensors")
    saved.write_bytes(saved.read_bytes()[:-64] + bytes(64))
    assert main(command) == 0
    assert "seed 42 starts afresh" in capsys.readouterr().err
    assert not saved.exists()


def test_a_killed_comparison_leaves_no_process(recipe, waiting, request):
    if not request.config.getoption("--all"):
        pytest.skip("imports TRL in a new interpreter; run with --all")
    command = [sys.executable, "-m", "trl_ext", "compare", recipe(COMPARED), "--seeds", "2"]
    process, pids = waiting(command, WITH_A_CHILD, target=lambda words: os.execv(words[0], words))
    process.kill()
    until(lambda: not any(map(is_alive, pids)), 20)


def test_a_killed_supervisor_takes_a_launchers_workers_with_it():
    from trl_ext.experiment.children import supervise_children

    def supervise():
        with supervise_children() as adopt:
            launcher = subprocess.Popen(["sh", "-c", "sleep 60 & echo $!; wait"], stdout=subprocess.PIPE)
            adopt(launcher.pid)
            ours.send([launcher.pid, int(launcher.stdout.readline())])
            launcher.wait()

    theirs, ours = FORK.Pipe(duplex=False)
    process = FORK.Process(target=supervise)
    process.start()
    pids = theirs.recv()
    assert all(map(is_alive, pids))
    process.kill()
    until(lambda: not any(map(is_alive, pids)), 20)
