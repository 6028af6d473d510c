"""Clocks, memory gauges and tables."""

import ctypes
import gc
import itertools
import os
import re
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch

from trl_ext.jobs.job import bf16_is_faster_on_cpu
from trl_ext.models import forward, group_sampler
from trl_ext.training import loss, step

GPU = torch.cuda.is_available()
BF16 = not os.environ.get("BENCH_FP32") and (torch.cuda.is_bf16_supported() if GPU else bf16_is_faster_on_cpu())
DEVICE, DTYPE = "cuda" if GPU else "cpu", torch.bfloat16 if BF16 else torch.float32


def now():
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_per_call(function, calls=10):
    """The mean of calls that are queued together, after one call that may compile."""
    function()
    start = now()
    for _ in range(calls):
        function()
    return (now() - start) / calls


def reset_peak_memory():
    gc.collect()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    else:  # Linux only
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_megabytes():
    """Allocated on the GPU, or else resident in this process."""
    if GPU:
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def alternate(sides, repeats):
    """Call each side in turn with the round's number, and take the median of each figure that it returns."""
    rounds = [{name: side(number) for name, side in sides.items()} for number in range(repeats)]
    return {name: [statistics.median(row) for row in zip(*(r[name] for r in rounds), strict=True)] for name in sides}


@contextmanager
def own_time():
    """Yields a function that gives the seconds spent so far in trl-ext and its plugins, outside the model.

    That includes what TRL does on their behalf: tokenising, decoding, rewards and its loss.
    """
    seconds = defaultdict(float)

    def timed(owner, name, account):
        original = getattr(owner, name)

        def wrapper(*args, **kwargs):
            start = now()
            result = original(*args, **kwargs)
            seconds[account] += now() - start
            return result

        return mock.patch.object(owner, name, wrapper)

    step_methods = ("_build_next_batch", "_start_update", "_raise_plugin_errors", "after_optimizer_step")
    ours = [*((step.StepRunner, name) for name in step_methods), (loss.PassLoss, "compute")]
    model = [(group_sampler.Sampler, "sample"), (forward.ForwardRunner, "run")]
    with ExitStack() as stack:
        for account, targets in (("ours", ours), ("model", model)):
            for owner, name in targets:
                stack.enter_context(timed(owner, name, account))
        yield lambda: seconds["ours"] - seconds["model"]


def table(headers, rows):
    for row in itertools.chain([headers, ["---"] * len(headers)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
