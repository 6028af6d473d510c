"""The forward pass: log-probs and entropy of ragged rows, by the trainer's path or by the fast ones."""

import math
from collections.abc import Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from trl_ext.adapter.head import OwnHead
from trl_ext.adapter.images import ImageStore
from trl_ext.adapter.protocol import Backend, Model, Output
from trl_ext.errors import UsageError
from trl_ext.fast.attention.routing import own_attention
from trl_ext.fast.packing import IGNORED, Packing, Row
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
            spare: A row with an image, if any rank may have one. The trainer's own path then runs. Where ranks share
                weights or gradients, each must run the vision layers, so one without images runs this row as well.
        """
        has_images = any(row.images for row in rows)
        if spare or has_images:
            paths = ()
        elif paths is None:
            paths = self.paths
        needs_spare = self._backend.ranks.count > 1 and not has_images
        if not (spare and needs_spare) and not any(row.turns for row in rows):
            return self._run(model, rows, width, paths, aux_loss)
        pieces = [row.pieces() for row in rows]
        sequences = [sequence for of_row in pieces for _, sequence in of_row]
        if spare and needs_spare:
            sequences.append(spare.pieces()[0][1])
        longest = max(1, *(len(sequence.completion_ids) for sequence in sequences))
        return _joined(self._run(model, sequences, longest, paths, aux_loss), pieces, width)

    def _run(self, model: Model, rows: Sequence[Row], width: int, paths: Container[str], aux_loss: bool) -> Output:
        self._check_images_are_there(rows)
        if "shared_prompt" not in paths:
            return self._padded(model, rows, width, "one_pass_head" in paths, aux_loss)
        with own_attention(self._backend.policy.unwrap(model)):
            return self._packed(model, rows, width, "one_pass_head" in paths)

    def packs(self, rows: Iterable[Row]) -> bool:
        """Whether the passes of a batch with these rows share their prompts."""
        return "shared_prompt" in self.paths and with_an_image(rows) is None

    def attention(self, model: Model, packed: bool) -> AbstractContextManager[None]:
        """Within it the model attends as it does in `run`."""
        return own_attention(self._backend.policy.unwrap(model)) if packed else nullcontext()

    def _padded(self, model: Model, rows: Sequence[Row], width: int, own_head: bool, aux_loss: bool) -> Output:
        """One padded row for each: its left padding, its prompt, its completion."""
        device, pad = self._backend.device, self._backend.generation.tokenizer.pad_token_id
        starts = [row.left_pad + len(row.prompt_ids) for row in rows]
        multiple = self._backend.args.pad_to_multiple_of or 1
        ends = [start + max(len(row.completion_ids), 1) for start, row in zip(starts, rows, strict=True)]
        length = math.ceil(max(*ends, min(starts) + width) / multiple) * multiple

        def matrix(values: Sequence[tuple[int, ...]], fill: int) -> Tensor:
            shifted = [(fill,) * row.left_pad + value for row, value in zip(rows, values, strict=True)]
            return pad_rows(shifted, fill, width=length, dtype=torch.int64, device=device)

        ids = matrix([row.prompt_ids + row.completion_ids for row in rows], pad)
        attended = matrix([(1,) * (len(row.prompt_ids) + len(row.completion_ids)) for row in rows], 0)
        columns = torch.tensor(starts, device=device)[:, None] + torch.arange(width, device=device)
        inside, columns = columns < length, columns.clamp(max=length - 1)
        if own_head:
            labels = matrix([(IGNORED,) * (len(row.prompt_ids) - 1) + row.completion_ids for row in rows], IGNORED)
            output = self.head.score(model, labels, {"input_ids": ids, "attention_mask": attended})
            columns = columns - 1  # a token is predicted at the position before it
        else:
            images = [self.images.open(row.images) for row in rows]
            output = self._backend.policy.padded(model, ids, attended, length - min(starts), aux_loss, images)
            columns = columns - min(starts)  # it gives everything after the shortest prompt
        logps, entropy = output.logps.to(device), output.entropy.to(device)
        return Output(logps.gather(1, columns) * inside, entropy.gather(1, columns) * inside, output.aux_loss)

    def _check_images_are_there(self, rows: Sequence[Row]) -> None:
        """Without its pixels the model would read an image's tokens as words, and raise no error."""
        image_token = getattr(self._backend.generation.processor, "image_token_id", None)
        if image_token is not None and any(not row.images and image_token in row.prompt_ids for row in rows):
            raise UsageError(
                "A row's prompt has the tokens of an image, but the row has no image. Put the images into the "
                "dataset's `image` or `images` column. A plugin that builds a Rollout must copy its `images` too."
            )

    def _packed(self, model: Model, rows: Sequence[Row], width: int, own_head: bool) -> Output:
        """One sequence for all the rows, in which whatever they begin with in common appears once."""
        device = self._backend.device
        packing = Packing(rows, device)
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
