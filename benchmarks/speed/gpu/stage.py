"""Runs one stage of `tools/gpu.sh` in this process, for example under a profiler."""

import argparse
import logging
import platform
import sys
import warnings
from datetime import date
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed.gpu.report import Report
from benchmarks.speed.gpu.schedule import STAGES

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.gpu.stage", description=__doc__)
parser.add_argument("figures", type=Path, help="the file to append the results to")
parser.add_argument("stage", choices=STAGES)
parser.add_argument("--rehearse", action="store_true", help="at a tiny size, which a CPU can run")
parser.add_argument("--wait", action="store_true", help="after the imports, wait for a line on the standard input")


def run(options, report):
    module, function = STAGES[options.stage].function.split(".")
    try:
        import torch

        from benchmarks.speed.gpu.workload import FULL, TINY
        from benchmarks.speed.measuring import GPU

        measure = getattr(import_module(f"benchmarks.speed.gpu.{module}"), function)
    finally:  # an error too must wait for the stage's turn
        if options.wait and not sys.stdin.readline():
            sys.exit()
    if not GPU and not options.rehearse:
        raise RuntimeError(f"torch {torch.__version__} sees no GPU")
    device = torch.cuda.get_device_name() if GPU else "CPU"
    versions = ", ".join(f"{name} {version(name)}" for name in ("trl", "transformers", "peft", "torch"))
    report.machine(f"{date.today()}: {device}, Python {platform.python_version()}, {versions}")
    note_warnings(report)
    measure(TINY if options.rehearse else FULL, report)


def note_warnings(report):
    """Show trl-ext's warnings with the table. Kernels, graphs and layers that fall back give a RuntimeWarning."""
    handler, show = logging.Handler(logging.WARNING), warnings.showwarning
    handler.emit = lambda record: report.note(f"warning: {record.getMessage()[:300]}")
    logging.getLogger("trl_ext").addHandler(handler)

    def note_and_show(message, category, *place):
        if category is RuntimeWarning:
            report.fallback(" ".join(str(message).split())[:300])
        show(message, category, *place)

    warnings.showwarning = note_and_show


if __name__ == "__main__":
    options = parser.parse_args()
    report = Report(options.figures, options.stage)
    try:
        run(options, report)
    except Exception as error:
        report.end(" ".join(f"{type(error).__name__}: {error}".split())[:160])
        raise
