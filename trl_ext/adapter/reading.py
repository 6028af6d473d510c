"""Passes without gradient, shared out over the ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from trl_ext.adapter.forward import Forward, with_an_image
from trl_ext.adapter.protocol import Backend
from trl_ext.fast.packing import Row
from trl_ext.fast.passes import in_turn, packed_plan, padded_plan, padded_positions

Reading = NDArray[np.float32]
"""`(2, T)`: the log-prob of each of a completion's tokens, and the entropy there."""


def read(backend: Backend, forward: Forward, rows: Sequence[Row], reference: bool) -> list[Reading]:
    """What the policy, or the reference model, makes of each row. Every rank gets all of it."""
    if not rows:
        return []
    ranks, most_rows = backend.ranks, backend.args.per_device_train_batch_size
    if forward.packs(rows):
        plan = packed_plan(rows, most_rows * max(padded_positions([row]) for row in rows), ranks.count)
    elif "dead_rows" in forward.paths:
        plan = padded_plan(rows, most_rows, ranks.count)
    else:  # a model may tell which rows stand beside a row
        plan = in_turn([list(range(len(rows))[i : i + most_rows]) for i in range(0, len(rows), most_rows)], ranks.count)

    own: list[tuple[int, Reading]] = []
    end, spare = (backend.generation.tokenizer.eos_token_id,), with_an_image(rows)
    with backend.policy.frozen(reference) as model:
        for members in plan[ranks.index]:
            share = [rows[i] for i in members] or [Row(end, end)]  # sharded weights need every rank in every pass
            lengths = [len(row.completion_ids) for row in share]
            output = forward.run(model, share, max(lengths), spare=spare)
            values = torch.stack([output.logps, output.entropy], dim=1).float().cpu().numpy()
            own += [(i, values[place, :, : lengths[place]].copy()) for place, i in enumerate(members)]
    results = dict(ranks.gather(own))
    return [results[i] for i in range(len(rows))]
