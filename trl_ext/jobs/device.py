"""Defaults that depend on the machine."""

import logging
import timeit
from collections.abc import Mapping
from typing import Any

import torch

logger = logging.getLogger("trl_ext")


def machine_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Use the CPU if there is nothing else, and there use fp32 unless bf16 is faster."""
    if not values.get("use_cpu") and torch.accelerator.is_available():
        return {}
    fast_bf16 = bf16_is_faster_on_cpu()
    if not fast_bf16 and (values.get("bf16") or values.get("dtype") == "bfloat16"):
        logger.warning(
            "This CPU has no fast bf16, which can be a hundred times slower. "
            "To run on it, try --bf16 false --dtype float32."
        )
    bf16 = fast_bf16 and not values.get("fp16") and values.get("dtype") != "float32"
    return {"use_cpu": True, "bf16": bf16, "dataloader_pin_memory": False}


def bf16_is_faster_on_cpu() -> bool:
    """The instructions must exist and win clearly, so that noise cannot make two runs on one machine differ."""
    if not any(getattr(torch.cpu, test, bool)() for test in ("_is_amx_tile_supported", "_is_avx512_bf16_supported")):
        return False

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(512, 512, dtype=dtype)
        return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))

    return seconds(torch.bfloat16) < 0.75 * seconds(torch.float32)
