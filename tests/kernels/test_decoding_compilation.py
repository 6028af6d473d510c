"""The Triton kernels of a decoding step compile for an A100 and an H100, into the code that they were designed for."""

import pytest

from tests.helpers.compile_ahead import compile_ahead

pytest.importorskip("triton")

KERNELS = {(name, gpu) for name in ("attention_kernel", "summary_kernel", "draw_kernel") for gpu in (80, 90)}


@pytest.mark.slow
def test_the_usual_kernels_load_16_bytes_at_a_time():
    compiled = compile_ahead("tests.helpers.decoding_launches:launch_usual_kernels")
    assert {(kernel.name, kernel.architecture) for kernel in compiled} == KERNELS
    for kernel in compiled:
        assert ("ld.global.v4" if kernel.name == "summary_kernel" else "cp.async.cg") in kernel.ptx
        if kernel.name == "attention_kernel":
            assert "mma.sync" in kernel.ptx
            assert kernel.shared_bytes <= 75 * 1024  # three programs fit on each of an H100's processors


@pytest.mark.long
def test_other_variants_compile_without_tf32_and_fit_in_the_shared_memory_of_smaller_gpus():
    compiled = compile_ahead("tests.helpers.decoding_launches:launch_other_variants")
    assert {(kernel.name, kernel.architecture) for kernel in compiled} == KERNELS
    assert not any(".tf32" in kernel.ptx for kernel in compiled)
    assert max(kernel.shared_bytes for kernel in compiled) <= 99 * 1024
