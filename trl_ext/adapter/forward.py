"""The forward pass: log-probs and entropy of ragged rows, by TRL's path or by the fast ones.

Every call goes through the model that it is given, wrapper and all. Beneath DDP's wrapper, gradients would not be
averaged, and nothing would say so.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import add_fused_lm_head, use_adapter

from trl_ext.fast.packing import IGNORED, Row, own_attention, pack
from trl_ext.kernels import one_pass_head, pad_rows
from trl_ext.patching import patched


class Output(NamedTuple):
    """`(B, T)` tensors that are 0 past the end of a completion, and the auxiliary loss of a mixture of experts."""

    logps: Tensor
    entropy: Tensor
    aux_loss: Tensor | None = None


def forward(
    trainer: Any, model: Any, rows: Sequence[Row], width: int, paths: Container[str], aux_loss: bool = False
) -> Output:
    run = _packed if "shared_prompt" in paths else _padded
    with attention_for(trainer, model, paths):
        return run(trainer, model, rows, width, "one_pass_head" in paths, aux_loss)


def attention_for(trainer: Any, model: Any, paths: Container[str]) -> AbstractContextManager[None]:
    """Gradient checkpointing runs the layers again, so a backward pass needs this too."""
    return own_attention(trainer.accelerator.unwrap_model(model)) if "shared_prompt" in paths else nullcontext()


def _padded(trainer: Any, model: Any, rows: Sequence[Row], width: int, own_head: bool, aux_loss: bool) -> Output:
    device, pad = trainer.accelerator.device, trainer._tokenizer.pad_token_id
    starts = [row.left_pad + len(row.prompt_ids) for row in rows]
    length = max(starts) + width
    length += -length % (trainer.pad_to_multiple_of or 1)

    def matrix(values: Sequence[tuple[int, ...]], fill: int) -> Tensor:
        shifted = [(fill,) * row.left_pad + value for row, value in zip(rows, values, strict=True)]
        return pad_rows(shifted, fill, width=length, dtype=torch.int64, device=device)

    ids = matrix([row.prompt_ids + row.completion_ids for row in rows], pad)
    attended = matrix([(1,) * (len(row.prompt_ids) + len(row.completion_ids)) for row in rows], 0)
    columns = torch.tensor(starts, device=device)[:, None] + torch.arange(width, device=device)
    if own_head:
        labels = matrix([(IGNORED,) * (len(row.prompt_ids) - 1) + row.completion_ids for row in rows], IGNORED)
        logps, entropy = _through_own_head(trainer, model, labels, input_ids=ids, attention_mask=attended)
        return Output(logps.gather(1, columns - 1), entropy.gather(1, columns - 1))
    logps, entropy, aux = trainer._get_per_token_logps_and_entropies(
        model,
        ids,
        attended,
        length - min(starts),
        compute_entropy=model is not trainer.ref_model,  # TRL gives the reference model a head without it
        compute_aux_loss=aux_loss,
    )
    entropy = torch.zeros_like(logps) if entropy is None else entropy
    columns = columns - min(starts)  # TRL returns everything after the shortest prompt
    return Output(logps.to(device).gather(1, columns), entropy.to(device).gather(1, columns), aux)


def _packed(trainer: Any, model: Any, rows: Sequence[Row], width: int, own_head: bool, aux_loss: bool) -> Output:
    device = trainer.accelerator.device
    if getattr(trainer.model.config, "rope_parameters", None):  # only distances count, so more rows can share
        rows = [row._replace(left_pad=0) for row in rows]
    packing = pack(rows, device, trainer.pad_to_multiple_of or 1)
    inputs = {"input_ids": packing.ids, "position_ids": packing.positions, "trl_ext_layout": packing}
    if own_head:
        logps, entropy = _through_own_head(trainer, model, packing.labels, **inputs)
    else:
        with trainer.accelerator.autocast():
            output = model(**inputs, shift_labels=packing.labels, fused_lm_head=True)
        logps, entropy = output.log_probs, output.log_probs * 0 if output.entropy is None else output.entropy
    spans = torch.tensor([[len(row.prompt_ids) - 1, len(row.completion_ids)] for row in rows], device=device)
    steps = torch.arange(width, device=device)
    inside = steps < spans[:, 1:]
    places = packing.spread.gather(1, (spans[:, :1] + steps) * inside)
    return Output(logps[0, places] * inside, entropy[0, places] * inside)


def _through_own_head(trainer: Any, model: Any, labels: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Both in the shape of `labels`, which holds the token that each position predicts."""
    head = trainer.accelerator.unwrap_model(model).get_output_embeddings()
    with patched(head, forward=lambda hidden: hidden), trainer.accelerator.autocast():
        hidden = model(**inputs, use_cache=False).logits  # any scale that the model gives its logits carries over
        mixed = torch.is_autocast_enabled(hidden.device.type) and not trainer.args.cast_lm_head_to_fp32
        dtype = torch.get_autocast_dtype(hidden.device.type) if mixed else head.weight.dtype
    scored = labels != IGNORED
    results = one_pass_head(hidden[scored].to(dtype), head.weight, labels[scored], head.bias, trainer.temperature)
    logps, entropy = (values.new_zeros(labels.shape).masked_scatter(scored, values) for values in results)
    return logps, entropy


@contextmanager
def at_temperature(trainer: Any, temperature: float | None) -> Iterator[None]:
    """TRL's head has its temperature built in, so a second one stands in front of it for a while."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    with (
        patched(model, forward=model.forward),
        patched(trainer, temperature=temperature),
        trainer.accelerator.autocast(),
    ):
        to_fp32 = trainer.args.cast_lm_head_to_fp32
        add_fused_lm_head(
            model, temperature=temperature, cast_lm_head_to_fp32=to_fp32, outputs=("log_probs", "entropy")
        )
        yield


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
