"""How to start a child process that trains on the CPU."""

import multiprocessing
import sys
from typing import Any

import torch


def get_process_context(modules: list[str]) -> Any:
    """A context of `multiprocessing`. Where it is safe, children are forked from a server that has imported `modules`.

    It is not safe on a machine with a GPU. Importing bitsandbytes starts CUDA there, which a forked child cannot use,
    and even a run on the CPU asks CUDA for its state.
    """
    if sys.platform != "linux" or torch.accelerator.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(modules)
    return context
