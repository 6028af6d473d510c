"""Turns images into the keys that rows carry, and back, so that buffers and checkpoints need hold no pixels.

The fast path `one_pass_head`: the trainer's head, with our kernel in it.

The forward pass: log-probs and entropy of ragged rows, by the trainer's path or by the fast ones.
"""

import io
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformers.image_transforms import to_pil_image

from trl_ext.api.episodes import ImageKey
from trl_ext.api.types import Group
from trl_ext.backend.records import Backend, Facts, ForwardOutput, Model
from trl_ext.errors import UsageError
from trl_ext.fast.packing import IGNORE_INDEX, PackedSequence, RolloutInput
from trl_ext.fast.paths import FastPaths
from trl_ext.fast.routing import route_attention
from trl_ext.kernels.divergence import HeadInputs
from trl_ext.kernels.head import GatherWeights, LogitTransform, trainable_head
from trl_ext.utils.images import find_images, has_images, prompt_with_images
from trl_ext.utils.packed import as_array
from trl_ext.utils.patching import patch_attributes

_ROWS_KEPT_OPEN = 32
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class ImageStore:
    """An image of the training set is known by its place there. Any other, such as a tool's, travels as a PNG."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.start_batch()

    def start_batch(self) -> None:
        self._keys: dict[bytes, ImageKey] = {}
        """By each image's digest."""
        self._of_row = lru_cache(_ROWS_KEPT_OPEN)(self._read_row)

    def index_dataset_images(self, groups: Iterable[Group]) -> None:
        """Look these groups' images up in the training set. A plugin may have changed a group's own copy."""
        dataset = self._facts.train_dataset
        size = len(dataset) if isinstance(dataset, Sized) else 0
        for group in groups:
            if has_images(group.row) and 0 <= group.prompt_id < size:
                for place, image in enumerate(self._of_row(group.prompt_id)):
                    if isinstance(image, str):
                        continue
                    digest = _digest(to_pil_image(image))
                    if not isinstance(self._keys.get(digest), tuple):  # `shape_requests` may have made it a PNG
                        self._keys[digest] = (group.prompt_id, place)

    def to_keys(self, images: Sequence[Any]) -> tuple[ImageKey, ...]:
        return tuple(image if isinstance(image, str) else self._key(to_pil_image(image)) for image in images)

    def open(self, keys: Sequence[ImageKey]) -> list[Any]:
        return [self._open(key) for key in keys]

    def _key(self, image: Any) -> ImageKey:
        digest = _digest(image)
        if digest not in self._keys:
            file = io.BytesIO()
            (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=1)
            self._keys[digest] = file.getvalue()
        return self._keys[digest]

    def _open(self, key: ImageKey) -> Any:
        if isinstance(key, str):
            return key
        if isinstance(key, bytes):
            from PIL import Image  # only a run with images needs Pillow

            return Image.open(io.BytesIO(key))
        prompt_id, place = key
        return self._of_row(prompt_id)[place]

    def _read_row(self, prompt_id: int) -> list[Any]:
        return find_images(prompt_with_images(self._facts.train_dataset[prompt_id]))


def _digest(image: Any) -> bytes:
    return xxhash.xxh3_128_digest(repr((image.mode, image.size, image.getpalette())).encode() + image.tobytes())


_RAMP = (-4096.0, -32.0, -1.0, 1.0, 4.0, 32.0, 4096.0)
"""Outputs of a head: below the usual caps, near them, and far beyond. Each is exact in half precision."""
_ROUNDING = 0.02
"""A model may scale and cap in bf16. That rounds up to five times, each time by at most 2⁻⁸."""


class OnePassHead:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def use_kernel(self) -> AbstractContextManager[None]:
        """Within it, each of the policy's forward passes uses our kernel. The backward pass may come later."""
        return self._backend.policy.use_head_kernel(trainable_head)

    @contextmanager
    def use_kernel_with_callback(
        self, watch: Callable[[HeadInputs, GatherWeights], None], tokens: int
    ) -> Iterator[None]:
        """As `installed`, for one pass that scores this many tokens. `watch` gets what the kernel does."""
        seen = []

        def kernel(
            hidden: Tensor,
            weight: Tensor,
            targets: Tensor,
            bias: Tensor | None,
            curve: LogitTransform,
            gathering: GatherWeights,
        ) -> tuple[Tensor, Tensor]:
            seen.append(len(hidden))
            if seen == [tokens]:
                watch(HeadInputs(hidden, weight, bias, curve), gathering)
            return trainable_head(hidden, weight, targets, bias, curve, gathering)

        with self._backend.policy.use_head_kernel(kernel):
            yield
        if seen != [tokens]:
            raise UsageError(
                "A plugin compares two models at the trainer's head, and this trainer computes log-probs in another "
                "way. Use trl_ext.GRPOTrainer's own."
            )

    @torch.no_grad()
    def check_logit_transform(self, model: Model, ids: tuple[int, ...]) -> None:
        """The model must scale and cap its logits as the kernel does, and do nothing else to them.

        Only large logits reveal a cap. So fixed numbers stand in for the head's output, and nothing is left to chance.
        """
        policy, tokens = self._backend.policy, torch.tensor([ids], device=self._backend.device)
        curve, ramp = self._curve(model, tokens), torch.tensor(_RAMP, device=tokens.device)
        head = policy.unwrap(model).get_output_embeddings()
        with patch_attributes(head, forward=lambda hidden: ramp.repeat(*hidden.shape[:-1], 1)), policy.autocast():
            logits = model(input_ids=tokens, use_cache=False).logits[0, -1].float() / policy.temperature
        capped = ramp if curve.cap is None else curve.cap * (ramp / curve.cap).tanh()
        if not torch.allclose(logits, curve.scale * capped, rtol=_ROUNDING):
            raise NotImplementedError("the model does not scale and cap its logits as its config says")

    def _curve(self, model: Model, tokens: Tensor) -> LogitTransform:
        """The one that the trainer's head hands to the kernel."""
        curves = []

        def note(
            hidden: Tensor,
            weight: Tensor,
            targets: Tensor,
            bias: Tensor | None,
            curve: LogitTransform,
            gathering: GatherWeights,
        ) -> tuple[Tensor, Tensor]:
            curves.append(curve)
            return hidden.new_zeros(len(targets)), hidden.new_zeros(len(targets))

        with self._backend.policy.use_head_kernel(note):
            self._backend.policy.forward_packed(model, tokens, {"input_ids": tokens})
        return curves[0]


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
