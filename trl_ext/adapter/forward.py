"""The forward pass: log-probs and entropy of ragged rows, through TRL's own head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import use_adapter

from trl_ext.kernels import pad_rows


class Row(NamedTuple):
    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]
    left_pad: int = 0


class Output(NamedTuple):
    """`(B, T)` tensors that are 0 past the end of a completion, and the auxiliary loss of a mixture of experts."""

    logps: Tensor
    entropy: Tensor
    aux_loss: Tensor | None


def forward(trainer: Any, model: Any, rows: Sequence[Row], width: int, aux_loss: bool = False) -> Output:
    device, pad = trainer.accelerator.device, trainer._tokenizer.pad_token_id
    starts = [row.left_pad + len(row.prompt_ids) for row in rows]
    length = max(starts) + width
    length += -length % (trainer.pad_to_multiple_of or 1)
    ids = [(pad,) * row.left_pad + row.prompt_ids + row.completion_ids for row in rows]
    attended = [(0,) * row.left_pad + (1,) * (len(row.prompt_ids) + len(row.completion_ids)) for row in rows]
    logps, entropy, aux = trainer._get_per_token_logps_and_entropies(
        model,
        pad_rows(ids, pad, width=length, dtype=torch.int64, device=device),
        pad_rows(attended, width=length, dtype=torch.int64, device=device),
        length - min(starts),
        compute_entropy=model is not trainer.ref_model,  # TRL gives the reference model a head without it
        compute_aux_loss=aux_loss,
    )
    entropy = torch.zeros_like(logps) if entropy is None else entropy
    # TRL returns everything after the shortest prompt, so each row starts at an offset of its own.
    columns = (torch.tensor(starts)[:, None] - min(starts) + torch.arange(width)).to(logps.device)
    return Output(logps.gather(1, columns).to(device), entropy.gather(1, columns).to(device), aux)


@contextmanager
def frozen(trainer: Any, reference: bool = False) -> Iterator[Any]:
    """The policy, or the reference model, ready for forward passes without gradient."""
    model, adapter = trainer.model, nullcontext()
    if reference and trainer.ref_model is not None:
        model = trainer.ref_model
    elif reference:
        unwrapped = trainer.accelerator.unwrap_model(model)
        adapter = use_adapter(unwrapped, "ref" if "ref" in unwrapped.peft_config else None)
    no_checkpoints = disable_gradient_checkpointing(trainer.model, trainer.args.gradient_checkpointing_kwargs)
    with torch.no_grad(), no_checkpoints, adapter:
        yield model
