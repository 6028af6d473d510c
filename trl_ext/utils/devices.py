"""Copies to a device that do not wait for it, and the size of its free memory."""

from collections.abc import Sequence

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy a CPU tensor to the device. A plain `to` would first wait for all the work that is queued there."""
    device = torch.device(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=device.type != "mps")


def upload_arrays(arrays: Sequence[ArrayLike], device: torch.device, dtype: DTypeLike = np.int64) -> list[Tensor]:
    """Convert arrays to tensors of one dtype on the device, with a single `upload`."""
    converted = [np.asarray(array, dtype=dtype) for array in arrays]
    joined = upload(torch.from_numpy(np.concatenate(converted, axis=None)), device)
    parts = joined.split([array.size for array in converted])  # type: ignore[no-untyped-call]
    return [part.view(array.shape) for part, array in zip(parts, converted, strict=True)]


def free_memory(device: torch.device) -> int:
    """Return the bytes that large new tensors could take. For any device but a CUDA GPU, those of the host."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    stats = torch.cuda.memory_stats(device)
    # torch can give back what it has reserved, except for the gaps in segments that are partly in use.
    reserved, active, gaps = (
        stats.get(f"{name}_bytes.all.current", 0) for name in ("reserved", "active", "inactive_split")
    )
    return int(torch.cuda.mem_get_info(device)[0] + reserved - active - gaps)
