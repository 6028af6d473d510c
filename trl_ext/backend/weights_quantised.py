"""Keeps a 4-bit model fit for training."""

from typing import Any


def keep_4bit_model_trainable(model: Any) -> None:
    """Stop bitsandbytes from repacking the weights for inference.

    On a CPU with AVX-512 BF16 it does so, for good, at the first pass in evaluation mode, such as a held-out one.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
