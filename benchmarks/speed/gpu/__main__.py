import argparse
import platform
import sys
import warnings
from importlib.metadata import version

import torch

from benchmarks.speed.gpu import kernels, memory, step, update
from benchmarks.speed.gpu.workload import FULL, TINY
from benchmarks.speed.measuring import GPU

STAGES = {"update": update, "kernels": kernels, "step": step, "memory": memory}

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.gpu")
parser.add_argument("stage", choices=STAGES)
parser.add_argument("--rehearse", action="store_true", help="at a tiny size, which a CPU can run")
options = parser.parse_args()
if not GPU and not options.rehearse:
    sys.exit(f"torch {torch.__version__} sees no GPU.")

warnings.filterwarnings("error", "The Triton kernel")  # or the torch path would be measured under Triton's name
versions = ", ".join(f"{name} {version(name)}" for name in ("trl", "transformers", "peft", "torch"))
print(f"\n{torch.cuda.get_device_name() if GPU else 'CPU'}, Python {platform.python_version()}, {versions}\n")
faults = STAGES[options.stage].run(TINY if options.rehearse else FULL)
sys.exit("\n".join(f"FAILED: {fault}" for fault in faults) or 0)
