"""The tests that bear on one GPU. Run as a program, this prints their files, for `make test-gpu`."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
ON_ANY_DEVICE = {"tests/fast/test_attention.py", "tests/kernels/test_triton.py"}
"""These use a GPU if there is one, and need no marker."""


def list_files():
    """Selecting by the marker would import every test file, and some need packages that the kit lacks."""
    files = [*ROOT.glob("tests/*/test_*.py"), *ROOT.glob("plugins/*/tests/test_*.py")]
    marked = {file.relative_to(ROOT).as_posix() for file in files if "mark.gpu" in file.read_text(encoding="utf-8")}
    return sorted(marked | ON_ANY_DEVICE)


def run(size, report):
    workers = min(len(os.sched_getaffinity(0)), 14)
    options = f"-p xdist.plugin -p no:cacheprovider -n {workers} --dist worksteal -v --tb short"
    with subprocess.Popen([sys.executable, "-m", "pytest", *options.split(), *list_files()]) as pytest:
        try:
            pytest.wait()
        finally:
            pytest.wait()  # after an interrupt it reports what it has
    if pytest.returncode:
        report.wrong(f"pytest ended with status {pytest.returncode}; log.txt has the failures")


if __name__ == "__main__":
    print(*list_files())
