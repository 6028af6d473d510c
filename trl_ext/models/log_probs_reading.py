"""Passes without gradient, shared out over the ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trl_ext.backend.records import Backend, ForwardOutput, Model
from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.passes import count_padded_positions, plan_packed_passes, plan_padded_passes, plan_round_robin
from trl_ext.models.forward import ForwardRunner, HeadCallback, find_row_with_image

LogProbArray = NDArray[np.float32]
"""`(2, T)`: the log-prob of each of a completion's tokens, and the entropy there."""


class InferenceModel(NamedTuple):
    """A model that is ready for passes without gradient."""

    model: Model
    is_tried: bool = True
    """Whether it has the policy's architecture, on which the shared prompt was tried."""
    vocabulary: int | None = None
    """Its number of tokens, if the policy's head is padded to more."""


def compute_log_probs(
    backend: Backend, forward: ForwardRunner, reader: InferenceModel, rows: Sequence[RolloutInput]
) -> list[LogProbArray]:
    """What the model makes of each row. Every rank gets all of it."""
    own: list[tuple[int, LogProbArray]] = []
    spare = find_row_with_image(rows)
    for members in plan_no_grad_passes(backend, forward, rows, reader.is_tried):
        output = run_no_grad_pass(backend, forward, reader, [rows[i] for i in members], spare)
        values = torch.stack([output.logps, output.entropy], dim=1).float().cpu().numpy()
        own += [(i, values[place, :, : len(rows[i].completion_ids)].copy()) for place, i in enumerate(members)]
    results = dict(backend.ranks.gather(own))
    return [results[i] for i in range(len(rows))]


def plan_no_grad_passes(
    backend: Backend, forward: ForwardRunner, rows: Sequence[RolloutInput], may_pack: bool = True
) -> list[list[int]]:
    """The indices of the rows in each of this rank's passes. All ranks have as many, and some may be empty."""
    ranks, most_rows = backend.ranks, backend.args.per_device_train_batch_size
    if may_pack and forward.can_pack(rows):
        plan = plan_packed_passes(rows, most_rows * max(count_padded_positions([row]) for row in rows), ranks.count)
    elif "dead_rows" in forward.paths:
        plan = plan_padded_passes(rows, most_rows, ranks.count)
    else:  # a model may tell which rows stand beside a row
        plan = plan_round_robin(
            [list(range(len(rows))[i : i + most_rows]) for i in range(0, len(rows), most_rows)], ranks.count
        )
    return plan[ranks.index]


def run_no_grad_pass(
    backend: Backend,
    forward: ForwardRunner,
    reader: InferenceModel,
    rows: Sequence[RolloutInput],
    spare: RolloutInput | None,
    at_head: HeadCallback | None = None,
) -> ForwardOutput:
    """One pass, even without rows, since sharded weights need every rank in every pass."""
    end = backend.generation.tokenizer.eos_token_id
    rows = rows or [RolloutInput((end,), (end,))]
    if reader.vocabulary is not None:
        rows = [_within(row, reader.vocabulary, end) for row in rows]
    paths = None if reader.is_tried else [name for name in ("one_pass_head",) if name in forward.paths]
    width = max(len(row.completion_ids) for row in rows)
    return forward.run(reader.model, rows, width, paths, spare=spare, at_head=at_head)


def _within(row: RolloutInput, vocabulary: int, end: int) -> RolloutInput:
    """The policy may sample one of the rows that pad its head. To a model without that row, it reads as an ending."""
    if max(row.completion_ids, default=0) < vocabulary:
        return row
    return row._replace(completion_ids=tuple(token if token < vocabulary else end for token in row.completion_ids))
