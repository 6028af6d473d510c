"""The table of tools/gpu.sh, and how its stages share the time. The stages here are stand-ins that time nothing."""

import os
import sys

import pytest

from benchmarks.speed.gpu import schedule
from benchmarks.speed.gpu.report import PASSED, TARGETS, Report, read, render
from benchmarks.speed.gpu.schedule import DEFAULT_STAGES, Stage, run_stages
from benchmarks.speed.gpu.tests import ROOT, list_files


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "figures.jsonl"
    path.touch()
    return path


def started(path, stage):
    report = Report(path, stage)
    report.start(is_rehearsal=False)
    return report


def row(path, target):
    """The cells of a target's row, by their heading."""
    lines = [line[2:-2].split(" | ") for line in render(read(path)).splitlines() if line.startswith("| ")]
    assert len(lines) == 2 + len(TARGETS)
    return dict(zip(lines[0], lines[2 + list(TARGETS).index(target)], strict=True))


@pytest.mark.parametrize(
    ("target", "value", "cells"),
    [
        ("step", 10.0, ("10.000×", "≥ 10×", "met")),
        ("step", 9.99, ("9.990×", "≥ 10×", "missed")),
        ("token", 2.0, ("2.000 ms", "≤ 2.0 ms", "met")),
        ("token", 2.01, ("2.010 ms", "≤ 2.0 ms", "missed")),
        ("token", -0.5, ("-0.500 ms", "≤ 2.0 ms", "missed")),
        ("update-7b memory", 1.01, ("1.010×", "≤ 1×", "missed")),
        ("later start", float("nan"), ("nan s", "≤ 15 s", "missed")),
    ],
)
def test_a_figure_is_judged_by_its_target(path, target, value, cells):
    report = started(path, TARGETS[target].stage)
    report.figure(target, value, "its | basis")
    report.end(PASSED)
    assert tuple(row(path, target).values())[1:] == (*cells, "its / basis")


@pytest.mark.parametrize("error", [0.2, float("nan")])
def test_a_wrong_result_meets_no_target(path, error):
    report = started(path, "update-lora")
    report.check("the gradient", error, limit=0.1)
    report.figure("update-lora", 100, "")
    report.end(PASSED)
    assert row(path, "update-lora")["verdict"].startswith("missed, with a wrong result (the gradient")


def test_a_fallback_shows_in_the_verdicts_of_its_stage_alone(path):
    for stage in ("token", "token-lora"):
        report = started(path, stage)
        report.figure(stage, 1.0, "")
        report.end(PASSED)
    report.fallback("it runs eagerly")
    assert row(path, "token")["verdict"] == "met"
    assert row(path, "token-lora")["verdict"] == "met; FELL BACK: it runs eagerly"


def test_a_stage_that_runs_again_loses_its_old_figures(path):
    started(path, "step").figure("step", 11, "")
    started(path, "step").end("it broke")
    assert row(path, "step")["verdict"] == "not run (`step`: it broke)"


def test_a_rehearsal_says_so(path):
    started(path, "step")
    assert "REHEARSAL" not in render(read(path))
    Report(path, "token").start(is_rehearsal=True)
    assert "REHEARSAL" in render(read(path))


def test_the_default_stages_start_with_the_step_and_give_every_target_within_ten_minutes():
    assert next(iter(DEFAULT_STAGES)) == "step"
    assert {target.stage for target in TARGETS.values()} == set(DEFAULT_STAGES)
    assert sum(stage.seconds for stage in DEFAULT_STAGES.values()) <= schedule.DEFAULT_SECONDS < 600


def stand_in(path, stage, then=""):
    """A command that waits for its turn, records a figure of 1 and its process id, and runs the code `then`."""
    code = f"""
import os, pathlib, signal, sys, time
sys.path.insert(0, {str(ROOT)!r})
from benchmarks.speed.gpu.report import Report
input()
pathlib.Path({str(path.with_name(stage))!r}).write_text(str(os.getpid()))
Report(pathlib.Path({str(path)!r}), {stage!r}).figure({stage!r}, 1.0, "")
{then}
"""
    return [sys.executable, "-S", "-c", code]


def test_figures_outlast_a_crash_and_a_hang_and_later_stages_still_run(path, monkeypatch):
    # The last stage is expected to need all the time, so the hanging one gets only twice its own.
    for name, seconds in {"token": 1, "token-lora": 600}.items():
        monkeypatch.setitem(schedule.STAGES, name, Stage(seconds, ""))
    monkeypatch.setattr(schedule, "GRACE_SECONDS", 0.5)
    ends = {"step": "os._exit(3)", "token": "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"}
    commands = {name: stand_in(path, name, ends.get(name, "")) for name in ("step", "token", "token-lora")}
    run_stages(commands, path, 600, is_rehearsal=False)

    assert row(path, "step")["verdict"] == "missed, but the stage did not finish: its process ended with status 3"
    assert row(path, "first start")["verdict"] == "not run (`step`: its process ended with status 3)"
    assert row(path, "token")["verdict"] == "met, but the stage did not finish: out of time after 2 s"
    assert row(path, "deep token")["verdict"] == "not run (`token`: out of time after 2 s)"
    assert row(path, "token-lora")["verdict"] == "met"
    assert row(path, "head")["verdict"] == "not run (`kernels`: not asked for)"
    with pytest.raises(ProcessLookupError):
        os.kill(int(path.with_name("token").read_text()), 0)


def test_no_stage_starts_once_the_time_is_spent(path):
    commands = {"step": stand_in(path, "step", "time.sleep(600)"), "token": stand_in(path, "token")}
    run_stages(commands, path, 0.5, is_rehearsal=False)
    assert row(path, "token")["verdict"] == "not run (`token`: no time was left for it)"
    assert not path.with_name("token").exists()


@pytest.mark.slow
def test_the_kernels_stage_can_call_every_kernel(path):
    from benchmarks.speed.gpu import kernels, workload

    kernels.run(workload.TINY, started(path, "kernels"))
    assert "comparisons" in row(path, "kernels")["from"]


def test_the_tests_stage_finds_the_files_that_need_a_gpu():
    files = list_files()
    assert {"tests/fast/test_captured_steps.py", "tests/distributed/test_gpu_plugins.py"} < set(files)
    assert "tests/fast/test_scheduler.py" not in files
    assert all((ROOT / name).exists() for name in files)
