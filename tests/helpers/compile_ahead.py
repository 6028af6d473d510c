"""Compiles Triton kernels for an A100 and an H100, exactly as their real launches would. It needs no GPU."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
"""The most bytes that a program may ask for, by architecture. A launch that asks for more fails."""


class Compiled(NamedTuple):
    name: str
    architecture: int
    shared_bytes: int
    ptx: str


def compile_ahead(function):
    """Call a function, named as "module:name", and return a `Compiled` for each kernel it launches, on each GPU.

    The function runs in a process of its own, outside Triton's interpreter, and may use CPU or meta tensors. Its
    launches are compiled and not run, so their outputs stay uninitialised. Triton itself specialises the arguments.
    """
    with tempfile.TemporaryDirectory() as folder:
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | {"TRITON_CACHE_DIR": folder}
        results = Path(folder, "compiled.json")
        command = [sys.executable, "-m", "tests.helpers.compile_ahead", function, results]
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
        return [Compiled(*fields) for fields in json.loads(results.read_text())]


def main(function, results):
    import triton
    from triton.backends.compiler import GPUTarget

    compiled, run = set(), triton.JITFunction.run

    def use_gpu(architecture):
        driver = SimpleNamespace(
            get_current_device=lambda: architecture,  # Triton keeps the kernels of each device apart
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        triton.runtime.driver.set_active(driver)

    def compile_only(kernel, *arguments, grid, warmup, **options):
        for architecture, limit in SHARED_MEMORY.items():
            use_gpu(architecture)
            binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
            assert binary.asm["cubin"]
            assert binary.metadata.shared <= limit, f"{kernel.__name__} needs {binary.metadata.shared} shared bytes"
            compiled.add(Compiled(kernel.__name__, architecture, binary.metadata.shared, binary.asm["ptx"]))

    triton.JITFunction.run = compile_only
    pkgutil.resolve_name(function)()
    Path(results).write_text(json.dumps(sorted(compiled)))


if __name__ == "__main__":
    main(*sys.argv[1:])
