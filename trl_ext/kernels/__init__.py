"""Operations on per-token tensors, for the trainer and for plugins.

Each is a pure function that runs on the device of its tensors, without a host sync. Random numbers are passed in as an
argument. Masks are boolean, and values outside the mask are ignored even if they are not finite. Sums are computed in
at least float32.

`one_pass_head` also has a Triton implementation, which is used automatically on a GPU.
"""

from trl_ext.kernels.head import one_pass_head
from trl_ext.kernels.ops import (
    clipped_surrogate,
    keyed_uniform,
    masked_row_mean,
    pad_rows,
    select_in_window,
    token_covariance,
    weighted_sum,
)

__all__ = [
    "clipped_surrogate",
    "keyed_uniform",
    "masked_row_mean",
    "one_pass_head",
    "pad_rows",
    "select_in_window",
    "token_covariance",
    "weighted_sum",
]
