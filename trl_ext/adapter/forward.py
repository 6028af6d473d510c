"""The forward pass: log-probs and entropy of ragged rows, by the trainer's path or by the fast ones."""

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from trl_ext.adapter.head import OwnHead
from trl_ext.adapter.images import ImageStore
from trl_ext.adapter.protocol import Backend, Model, Output
from trl_ext.errors import UsageError
from trl_ext.fast.packing import IGNORED, Row, own_attention, pack
from trl_ext.fast.paths import FastPaths
from trl_ext.kernels import pad_rows


class Forward:
    """Runs the model on some rows, by the fast paths that are on or else as the trainer would."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.images = ImageStore(backend.facts)
        self.head = OwnHead(backend)
        self.paths = FastPaths()
        """The fast paths that are on."""

    def run(
        self,
        model: Model,
        rows: Sequence[Row],
        width: int,
        paths: Container[str] | None = None,
        aux_loss: bool = False,
        spare: Row | None = None,
    ) -> Output:
        """`(B, width)` tensors for the rows' completions.

        Args:
            paths: Stands in for the run's own, in a trial.
            spare: A row with an image, if any rank may have one. Where ranks share weights or gradients, each must
                then run the vision layers, so one without images runs this row as well.
        """
        needs_spare = self._backend.ranks.count > 1 and not any(row.images for row in rows)
        if not (spare and needs_spare) and not any(row.turns for row in rows):
            return self._run(model, rows, width, paths, aux_loss)
        pieces = [_pieces(row) for row in rows]
        sequences = [sequence for of_row in pieces for _, sequence in of_row]
        if spare and needs_spare:
            sequences.append(_pieces(spare)[0][1])
        longest = max(1, *(len(sequence.completion_ids) for sequence in sequences))
        return _joined(self._run(model, sequences, longest, paths, aux_loss), pieces, width)

    def _run(
        self, model: Model, rows: Sequence[Row], width: int, paths: Container[str] | None, aux_loss: bool
    ) -> Output:
        paths = self.paths if paths is None else paths
        if "shared_prompt" not in paths:
            return self._padded(model, rows, width, "one_pass_head" in paths, aux_loss)
        with own_attention(self._backend.policy.unwrap(model)):
            return self._packed(model, rows, width, "one_pass_head" in paths)

    def attention(self, model: Model) -> AbstractContextManager[None]:
        """Within it the model attends as it does in `run`."""
        return own_attention(self._backend.policy.unwrap(model)) if "shared_prompt" in self.paths else nullcontext()

    def _padded(self, model: Model, rows: Sequence[Row], width: int, own_head: bool, aux_loss: bool) -> Output:
        """One padded row for each: its left padding, its prompt, its completion."""
        device, pad = self._backend.device, self._backend.generation.tokenizer.pad_token_id
        starts = [row.left_pad + len(row.prompt_ids) for row in rows]
        multiple = self._backend.args.pad_to_multiple_of or 1
        length = math.ceil((max(starts) + width) / multiple) * multiple

        def matrix(values: Sequence[tuple[int, ...]], fill: int) -> Tensor:
            shifted = [(fill,) * row.left_pad + value for row, value in zip(rows, values, strict=True)]
            return pad_rows(shifted, fill, width=length, dtype=torch.int64, device=device)

        ids = matrix([row.prompt_ids + row.completion_ids for row in rows], pad)
        attended = matrix([(1,) * (len(row.prompt_ids) + len(row.completion_ids)) for row in rows], 0)
        columns = torch.tensor(starts, device=device)[:, None] + torch.arange(width, device=device)
        if own_head:
            labels = matrix([(IGNORED,) * (len(row.prompt_ids) - 1) + row.completion_ids for row in rows], IGNORED)
            output = self.head.score(model, labels, {"input_ids": ids, "attention_mask": attended})
            columns = columns - 1  # a token is predicted at the position before it
        else:
            images = [self._images_of(row) for row in rows]
            output = self._backend.policy.padded(model, ids, attended, length - min(starts), aux_loss, images)
            columns = columns - min(starts)  # it gives everything after the shortest prompt
        logps, entropy = output.logps.to(device), output.entropy.to(device)
        return Output(logps.gather(1, columns), entropy.gather(1, columns), output.aux_loss)

    def _images_of(self, row: Row) -> list[Any]:
        """Without its pixels the model would read an image's tokens as words, and raise no error."""
        image_token = getattr(self._backend.generation.processor, "image_token_id", None)
        if image_token is not None and not row.images and image_token in row.prompt_ids:
            raise UsageError(
                "A row's prompt has the tokens of an image, but the row has no image. Put the images into the "
                "dataset's `image` or `images` column. A plugin that builds a Rollout must copy its `images` too."
            )
        return self.images.open(row.images)

    def _packed(self, model: Model, rows: Sequence[Row], width: int, own_head: bool) -> Output:
        """One sequence for all the rows, in which whatever they begin with in common appears once."""
        device = self._backend.device
        packing = pack(rows, device, self._backend.args.pad_to_multiple_of or 1)
        inputs = {"input_ids": packing.ids, "position_ids": packing.positions, "trl_ext_layout": packing}
        if own_head:
            output = self.head.score(model, packing.labels, inputs)
        else:
            output = self._backend.policy.packed(model, packing.labels, inputs)
        spans = torch.tensor([[len(row.prompt_ids) - 1, len(row.completion_ids)] for row in rows], device=device)
        steps = torch.arange(width, device=device)
        inside = steps < spans[:, 1:]
        places = packing.spread.gather(1, (spans[:, :1] + steps) * inside)
        return Output(output.logps[0, places] * inside, output.entropy[0, places] * inside)


def with_an_image(rows: Iterable[Row]) -> Row | None:
    return next((row for row in rows if row.images), None)


def _pieces(row: Row) -> list[tuple[int, Row]]:
    """The sequences that the model reads for a row, each with the place in the row's completion where it starts."""
    if not row.turns:
        return [(0, row)]
    return [(start, Row(prompt, row.completion_ids[start:end], 0, row.images)) for (start, end), prompt in row.turns]


def _joined(output: Output, pieces: Sequence[Sequence[tuple[int, Row]]], width: int) -> Output:
    """From a value for each token of each piece, one for each token of each row. It is 0 between the pieces."""
    stride = output.logps.shape[1]
    places, first = torch.full((len(pieces), width), -1), 0
    for i, of_row in enumerate(pieces):
        for start, sequence in of_row:
            length = len(sequence.completion_ids)
            places[i, start : start + length] = torch.arange(first, first + length)
            first += stride
    places = places.to(output.logps.device)

    def placed(values: Tensor) -> Tensor:
        return torch.where(places >= 0, values.flatten()[places.clamp(min=0)], 0.0)

    return Output(placed(output.logps), placed(output.entropy), output.aux_loss)
