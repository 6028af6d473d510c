"""Token-level operations, for the trainer and for plugins.

Each is a pure function that runs on its tensors' device and never waits for it; randomness comes in as an argument.
Masks are boolean, and values outside the mask are ignored even if they are not finite. Sums are taken in float32 at
least. The statistics, the surrogate, the head and the comparisons of two heads each have a Triton twin, which
`dispatch` picks on a GPU.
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
