"""The forward pass: log-probs and entropy of ragged rows, by the trainer's path or by the fast ones."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from trl_ext.backend.records import Backend, ForwardOutput, Model
from trl_ext.errors import UsageError
from trl_ext.fast.packing import IGNORE_INDEX, PackedSequence, RolloutInput
from trl_ext.fast.paths import FastPaths
from trl_ext.fast.routing_routing import route_attention
from trl_ext.kernels.comparing import HeadInputs
from trl_ext.kernels.head_training import GatherWeights
from trl_ext.models.forward_head import OnePassHead
from trl_ext.models.forward_images import ImageStore
from trl_ext.utils.packed import as_array

HeadCallback = Callable[[HeadInputs, GatherWeights, Tensor], None]
"""Is called while the model's head is whole. The `(B, width)` tensor has each token's index in the hidden states."""
_Arrange = Callable[[Tensor], Tensor]


class ForwardRunner:
    """Runs the model on some rows, by the fast paths that are on or else as the trainer would."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.images = ImageStore(backend.trainer_info)
        self.head = OnePassHead(backend)
        self.paths = FastPaths()
        """The fast paths that are on."""

    def run(
        self,
        model: Model,
        rows: Sequence[RolloutInput],
        width: int,
        paths: Container[str] | None = None,
        aux_loss: bool = False,
        spare: RolloutInput | None = None,
        at_head: HeadCallback | None = None,
    ) -> ForwardOutput:
        """`(B, width)` tensors for the rows' completions.

        Args:
            paths: Stands in for the run's own, in a trial.
            spare: A row with an image, if any rank may have one. The rows are then padded. Where ranks share
                weights or gradients, each must run the vision layers, so one without images runs this row as well.
            at_head: With it, the head's kernel is ours whatever the paths.
        """
        has_images = any(row.images for row in rows)
        paths = self.paths if paths is None else paths
        if spare or has_images:
            paths = ["one_pass_head"] if "one_pass_head" in paths else []
        needs_spare = self._backend.ranks.count > 1 and not has_images
        if not (spare and needs_spare) and not any(row.turns for row in rows):
            return self._run(model, rows, width, paths, aux_loss, at_head)
        pieces = [row.sequences() for row in rows]
        sequences = [sequence for of_row in pieces for _, sequence in of_row]
        if spare and needs_spare:
            sequences.append(spare.sequences()[0][1])
        longest = max(1, *(len(sequence.completion_ids) for sequence in sequences))
        joined = _joining(pieces, longest, width)

        def at_pieces(side: HeadInputs, gathering: GatherWeights, places: Tensor) -> None:
            if at_head is not None:
                at_head(side, gathering, joined(places))

        output = self._run(model, sequences, longest, paths, aux_loss, at_head and at_pieces)
        return ForwardOutput(joined(output.logps), joined(output.entropy), output.aux_loss)

    def _run(
        self,
        model: Model,
        rows: Sequence[RolloutInput],
        width: int,
        paths: Container[str],
        aux_loss: bool,
        at_head: HeadCallback | None,
    ) -> ForwardOutput:
        self._check_images_are_there(rows)
        with self.head.use_kernel() if "one_pass_head" in paths else nullcontext():
            if "shared_prompt" not in paths:
                return self._run_padded(model, rows, width, aux_loss, at_head)
            with route_attention(self._backend.policy.unwrap(model)):
                return self._run_packed(model, rows, width, at_head)

    def _telling(
        self, at_head: HeadCallback | None, scored: Tensor, count: int, arranged: _Arrange
    ) -> AbstractContextManager[None]:
        """The head gets the `count` positions that are `scored`, row by row. `arranged` gives the output's form."""
        if at_head is None:
            return nullcontext()
        places = arranged(scored.flatten().cumsum(0).view_as(scored) - 1)
        return self.head.use_kernel_with_callback(lambda side, gathering: at_head(side, gathering, places), count)

    def can_pack(self, rows: Iterable[RolloutInput]) -> bool:
        """Whether the passes of a batch with these rows share their prompts."""
        return "shared_prompt" in self.paths and find_row_with_image(rows) is None

    def attention_context(self, model: Model, packed: bool) -> AbstractContextManager[None]:
        """Within it the model attends as it does in `run`."""
        return route_attention(self._backend.policy.unwrap(model)) if packed else nullcontext()

    def _run_padded(
        self, model: Model, rows: Sequence[RolloutInput], width: int, aux_loss: bool, at_head: HeadCallback | None
    ) -> ForwardOutput:
        """One padded row for each: its left padding, its prompt, its completion."""
        device, pad = self._backend.device, self._backend.generation.tokenizer.pad_token_id
        starts = [row.left_pad + len(row.prompt_ids) for row in rows]
        multiple = self._backend.args.pad_to_multiple_of or 1
        ends = [start + max(len(row.completion_ids), 1) for start, row in zip(starts, rows, strict=True)]
        length = math.ceil(max(*ends, min(starts) + width) / multiple) * multiple
        ids, attended = np.full((len(rows), length), pad), np.zeros((len(rows), length), dtype=np.int64)
        for i, (row, start) in enumerate(zip(rows, starts, strict=True)):
            end = start + len(row.completion_ids)
            ids[i, row.left_pad : end] = as_array(row.prompt_ids + row.completion_ids, np.int64)
            attended[i, row.left_pad : end] = 1
        images, last = [self.images.open(row.images) for row in rows], length - min(starts)
        tokens, mask = torch.from_numpy(ids).to(device), torch.from_numpy(attended).to(device)

        # The output covers everything after the shortest prompt.
        columns = torch.tensor(starts, device=device)[:, None] - min(starts) + torch.arange(width, device=device)
        inside, columns = columns < last, columns.clamp(max=last - 1)

        def arranged(values: Tensor) -> Tensor:
            return values.to(device).gather(1, columns) * inside

        with self._telling(at_head, mask[:, -last:], int(attended[:, -last:].sum()), arranged):
            output = self._backend.policy.forward_padded(model, tokens, mask, last, aux_loss, images)
        return ForwardOutput(arranged(output.logps), arranged(output.entropy), output.aux_loss)

    def _check_images_are_there(self, rows: Sequence[RolloutInput]) -> None:
        """Without its pixels the model would read an image's tokens as words, and raise no error."""
        image_token = getattr(self._backend.generation.processor, "image_token_id", None)
        if image_token is not None and any(not row.images and image_token in row.prompt_ids for row in rows):
            raise UsageError(
                "A row's prompt has the tokens of an image, but the row has no image. Put the images into the "
                "dataset's `image` or `images` column. A plugin that builds a Rollout must copy its `images` too."
            )

    def _run_packed(
        self, model: Model, rows: Sequence[RolloutInput], width: int, at_head: HeadCallback | None
    ) -> ForwardOutput:
        """One sequence for all the rows, in which whatever they begin with in common appears once."""
        device = self._backend.device
        packing = PackedSequence(rows, device)
        inputs = {"input_ids": packing.ids, "position_ids": packing.positions, "trl_ext_layout": packing}
        spans = torch.tensor([[len(row.prompt_ids) - 1, len(row.completion_ids)] for row in rows], device=device)
        steps = torch.arange(width, device=device)
        inside = steps < spans[:, 1:]
        places = packing.unpack_index.gather(1, (spans[:, :1] + steps) * inside)

        def arranged(values: Tensor) -> Tensor:
            return values[0, places] * inside

        with self._telling(at_head, packing.labels != IGNORE_INDEX, packing.num_labels, arranged):
            output = self._backend.policy.forward_packed(model, packing.labels, inputs)
        return ForwardOutput(arranged(output.logps), arranged(output.entropy))


def find_row_with_image(rows: Iterable[RolloutInput]) -> RolloutInput | None:
    return next((row for row in rows if row.images), None)


def _joining(pieces: Sequence[Sequence[tuple[int, RolloutInput]]], stride: int, width: int) -> _Arrange:
    """From `stride` values for each piece, one for each token of each row. It is 0 between the pieces."""
    places, first = torch.full((len(pieces), width), -1), 0
    for i, of_row in enumerate(pieces):
        for start, sequence in of_row:
            length = len(sequence.completion_ids)
            places[i, start : start + length] = torch.arange(first, first + length)
            first += stride

    def joined(values: Tensor) -> Tensor:
        on_device = places.to(values.device)
        return torch.where(on_device >= 0, values.flatten()[on_device.clamp(min=0)], 0)

    return joined
