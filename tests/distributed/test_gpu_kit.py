"""What goes into the kit, and how tools/gpu.sh treats its stages. A stand-in for Python plays the stages."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tools.gpu_kit import pins

SCRIPT = Path(__file__).parents[2] / "tools" / "gpu.sh"
STAGES = ["install", "step", "update", "tests", "kernels", "memory"]


def test_the_kit_has_what_trl_needs_and_no_torch():
    names = {pin.split("==")[0] for pin in pins("3.12")}
    assert names >= {"trl", "transformers", "huggingface-hub", "httpcore2", "pydantic-core", "pytest-xdist"}
    assert not [name for name in names if name.startswith(("torch", "triton", "nvidia", "numpy", "pyarrow"))]


@pytest.fixture
def run(tmp_path):
    """Runs a copy of the script, in which the stage `update` does what is given, within `seconds`."""
    (tmp_path / "tools").mkdir()
    (tmp_path / ".gpu-kit").mkdir()
    (tmp_path / ".gpu-kit" / "any.whl").touch()

    def run_with(update, *stages, seconds=None):
        script = SCRIPT.read_text()
        if seconds:
            script = re.sub(r"(stage (install|step|update)) \d+", rf"\1 {seconds}", script)
        (tmp_path / "tools" / "gpu.sh").write_text(script)
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\necho "ran $*"\nif [ "$3" = update ]; then {update}; fi\n')
        python.chmod(0o755)
        command = ["bash", "tools/gpu.sh", "out", *stages]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHON": str(python)}, capture_output=True, text=True
        )

    return run_with


def verdicts(folder):
    lines = (folder / "out" / "summary.txt").read_text().splitlines()
    return [line.split(": ", 1)[1].rsplit(", after", 1)[0] for line in lines if line.split(":")[0] in STAGES]


def test_a_second_run_appends_to_the_same_few_files(run, tmp_path):
    assert [run("true").returncode for _ in range(2)] == [0, 0]
    assert verdicts(tmp_path) == ["passed"] * 12
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {"summary", *STAGES}
    assert (tmp_path / "out" / "step.log").read_text().count("ran -m benchmarks.speed.gpu step") == 2


@pytest.mark.parametrize(
    ("update", "verdict"), [("exit 3", "FAILED with status 3"), ("exec sleep 600", "FAILED: out of time, or killed")]
)
def test_a_stage_that_fails_or_hangs_loses_no_other(run, tmp_path, update, verdict):
    assert run(update, seconds=1).returncode == 1
    assert verdicts(tmp_path) == ["passed", "passed", verdict, *["passed"] * 3]
    assert "ran -m benchmarks.speed.gpu update" in (tmp_path / "out" / "update.log").read_text()


def test_only_the_named_stages_run_and_an_unknown_one_is_refused(run, tmp_path):
    assert run("exit 3", "step", "memory").returncode == 0
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {"summary", "install", "step", "memory"}
    done = run("true", "steps")
    assert (done.returncode, "The stages are: step" in done.stderr) == (2, True)


def test_without_a_kit_it_says_how_to_get_one(run, tmp_path):
    shutil.rmtree(tmp_path / ".gpu-kit")
    done = run("true")
    assert done.returncode == 2
    assert "make gpu-kit" in done.stderr
