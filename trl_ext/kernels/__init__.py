"""Token-level operations on `(B, T)` tensors, for the trainer and for plugins.

Each is a pure function that runs on its tensors' device and never waits for it. Masks are boolean, and values outside
the mask are ignored even if they are not finite. Sums are taken in float32 at least.
"""

from trl_ext.kernels.padding import pad_rows
from trl_ext.kernels.selection import keyed_uniform, select_in_window
from trl_ext.kernels.statistics import masked_row_mean, token_covariance, weighted_sum

__all__ = ["keyed_uniform", "masked_row_mean", "pad_rows", "select_in_window", "token_covariance", "weighted_sum"]
