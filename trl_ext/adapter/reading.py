"""Passes without gradient, shared out over the ranks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trl_ext.adapter.forward import Forward, with_an_image
from trl_ext.adapter.protocol import Backend
from trl_ext.fast.packing import Row

Reading = NDArray[np.float32]
"""`(2, T)`: the log-prob of each of a completion's tokens, and the entropy there."""


def read(backend: Backend, forward: Forward, rows: Sequence[Row], reference: bool) -> list[Reading]:
    """What the policy, or the reference model, makes of each row. Every rank gets all of it."""
    if not rows:
        return []
    spare = with_an_image(rows)
    with backend.policy.frozen(reference) as model:

        def run(share: list[Row]) -> list[Reading]:
            lengths = [len(row.completion_ids) for row in share]
            output = forward.run(model, share, max(lengths), spare=spare)
            values = np.stack([output.logps.float().cpu().numpy(), output.entropy.float().cpu().numpy()], axis=1)
            return [of_row[:, :length].copy() for of_row, length in zip(values, lengths, strict=True)]

        return backend.ranks.map(run, rows, backend.args.per_device_train_batch_size)
