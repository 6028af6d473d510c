"""Runs a function on two CPU ranks, on loopback."""

import gc
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch
from torch.multiprocessing.spawn import start_processes

from trl_ext.utils import distributed_forking as forking

T = TypeVar("T")
_PATIENCE = 300  # seconds


def run_on_two_ranks(function: Callable[[], T], pickle_by_value: Iterable[Any] = ()) -> list[T]:
    """Each rank's result. The modules of the objects in `sent` travel by value: a test's may not be importable."""
    modules = {sys.modules.get(getattr(item, "__module__", None) or "") for item in (function, *pickle_by_value)}
    by_value = [module for module in modules if module and not _is_installed(module)]
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        job = cloudpickle.dumps(function)
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    method = forking.get_process_context(["trl_ext.testing"]).get_start_method()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        start: Any = start_processes
        ranks = start(_work, (job, port, folder), nprocs=2, join=False, start_method=method)
        deadline = time.monotonic() + _PATIENCE
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the ranks had not finished after {_PATIENCE} seconds")
        finally:
            for process in ranks.processes:
                process.kill()
        return [cloudpickle.loads(Path(folder, rank).read_bytes()) for rank in "01"]


def _is_installed(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return not file or module.__name__.startswith("trl_ext") or file.startswith((sys.prefix, sys.base_prefix))


def _work(rank: int, job: bytes, port: int, folder: str) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if sys.platform == "linux":  # gloo would take the interface of the machine's host name
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (for the life of the process)
    gc.freeze()  # so that the trainer's collections skip the imported modules
    tempfile.tempdir = folder
    torch.set_num_threads(1)
    Path(folder, str(rank)).write_bytes(cloudpickle.dumps(cloudpickle.loads(job)()))
    torch.distributed.destroy_process_group()
