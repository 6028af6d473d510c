"""TRL's fused head, with another kernel in the place of its own.

The rest of that head stays TRL's. It runs inside the wrapped model's forward pass, where FSDP has made the weight
whole, and gathers it under ZeRO 3. It also finds a multimodal wrapper's body, reads the logits' scale and cap from the
config, and adds the router's loss. So each of these is as on the plain path.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from trl.trainer import utils

from trl_ext.backend import trl_api as seams
from trl_ext.backend.records import HeadKernel
from trl_ext.kernels.head_tiles import LogitTransform
from trl_ext.utils.patching import patch_attributes


@contextmanager
def replace_head_kernel(kernel: HeadKernel) -> Iterator[None]:
    changes: dict[str, object] = {"_ChunkedLogProbFunction": SimpleNamespace(apply=partial(_call, kernel))}
    if seams.HEAD_SCORES_PADDING_WITHOUT_TRITON:
        changes["_use_triton"] = lambda device: True
    with patch_attributes(utils, **changes):
        yield


@contextmanager
def gather_head_with_fsdp(model: Any) -> Iterator[None]:
    """Within it, a trained head that FSDP 2 has left sharded is gathered by FSDP, which then averages its gradient.

    TRL reads the head's weight without calling the head, so FSDP gathers it only if it shares a unit with the last norm
    or the embeddings. In a multimodal wrapper it need not. TRL would then gather it alone, and each rank would train
    its shard on its own rows, with no error.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    head = model.get_output_embeddings()
    if not (hasattr(head, "unshard") and torch.is_grad_enabled()):
        yield
        return

    def after_the_body(*_: object) -> None:
        if any(isinstance(weight, DTensor) and weight.requires_grad for weight in head.parameters()):
            head.unshard()

    with model.base_model.register_forward_hook(after_the_body):
        yield


def _call(
    kernel: HeadKernel,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    tile_width: int,
    cap: float | None,
    multiplier: float,
    outputs: tuple[str, ...],
    *extras: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Takes and gives what TRL's kernel does. That multiplies the logits, caps them, and divides by the temperature."""
    if set(outputs) - {"log_probs", "entropy"} or any(extra is not None for extra in extras):
        raise NotImplementedError("TRL's head was asked for more than the targets' log-probs and the entropy")
    if torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    curve = LogitTransform(multiplier / temperature, None if cap is None else cap / multiplier)
    logps, entropy = kernel(hidden, weight, targets, bias, curve, utils.maybe_gather_lm_head_ctx)
    return logps, entropy, *[None] * (seams.HEAD_RESULTS - 2)
