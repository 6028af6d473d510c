"""Measures trl-ext's speed on one GPU beside TRL's, and prints each target with its figure."""

import argparse
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.speed.gpu.report import find_fault, read, render
from benchmarks.speed.gpu.schedule import DEFAULT_SECONDS, DEFAULT_STAGES, STAGES, run_stages, skip_stages

parser = argparse.ArgumentParser(prog="bash tools/gpu.sh OUT_DIR", description=__doc__)
parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default, {', '.join(DEFAULT_STAGES)}")
parser.add_argument("--seconds", type=float, default=DEFAULT_SECONDS, help="for the whole run; by default %(default)s")
parser.add_argument("--out", type=Path, required=True, help=argparse.SUPPRESS)
parser.add_argument("--install-in", required=True, help=argparse.SUPPRESS)
parser.add_argument("--rehearse", action="store_true", help=argparse.SUPPRESS)
parser.epilog = f"These stages run only if named: {', '.join(name for name in STAGES if name not in DEFAULT_STAGES)}."
options, start = parser.parse_intermixed_args(), time.monotonic()
wanted = {*(options.stages or DEFAULT_STAGES)}
if strays := wanted - set(STAGES):
    parser.error(f"There is no stage {strays.pop()!r}. The stages are: {', '.join(STAGES)}.")
if "restart" in wanted:
    wanted.add("step")  # it fills the caches that `restart` starts from

path = options.out / "figures.jsonl"
child = [sys.executable, "-m", "benchmarks.speed.gpu.stage", "--wait", *["--rehearse"] * options.rehearse, path]
commands = {name: [*child, name] for name in STAGES if name in wanted}
pip = "pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --disable-pip-version-check --target"
install = [sys.executable, "-m", *pip.split(), options.install_in, *Path(".gpu-kit").glob("*.whl")]
signal.signal(signal.SIGTERM, signal.default_int_handler)
path.touch()
try:
    if subprocess.run(install).returncode:
        skip_stages(commands, path, options.rehearse, "the kit could not be installed")
    else:
        run_stages(commands, path, options.seconds - (time.monotonic() - start), options.rehearse)
finally:
    results = read(path)
    (options.out / "table.md").write_text(render(results), encoding="utf-8")
    print(f"\n{render(results)}")
sys.exit(any(find_fault(results[name]) for name in commands))
