"""From ragged rows to one tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trl_ext.utils.packed import as_array

_STAGING = {torch.bool: np.bool_, torch.int64: np.int64, torch.float32: np.float32}


def pad_rows(
    rows: Sequence[Sequence[float]],
    fill: float = 0,
    *,
    width: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Tensor:
    """`(B, width)`, padded on the right with `fill`, and sent to the device in one copy."""
    width = max(map(len, rows), default=0) if width is None else width
    padded: NDArray[Any] = np.full((len(rows), width), fill, dtype=_STAGING.get(dtype, np.float64))
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = as_array(row, padded.dtype) if isinstance(row, list | tuple) else row
    return torch.from_numpy(padded).to(device=device, dtype=dtype)
