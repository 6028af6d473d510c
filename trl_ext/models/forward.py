"""The forward pass: from rollouts of different lengths to each completion token's log-prob and entropy.

`ForwardRunner` either pads the rollouts as TRL does, or packs them into one sequence (the fast path `shared_prompt`).
`OnePassHead` puts trl-ext's kernel into the language model head (the fast path `one_pass_head`). `ImageStore` supplies
the images that rollouts refer to.
"""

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
from trl_ext.backend.facade import Backend, TrainerInfo
from trl_ext.backend.records import ForwardOutput, Model, decode_png, encode_png
from trl_ext.errors import UsageError
from trl_ext.fast.packing import IGNORE_INDEX, PackedSequence, RolloutInput
from trl_ext.fast.paths import FastPaths
from trl_ext.fast.routing import route_attention
from trl_ext.fast.sampler import Sampler
from trl_ext.kernels.divergence import HeadInputs
from trl_ext.kernels.head import GatherWeights, LogitTransform, trainable_head
from trl_ext.models.compiled_layers import CompiledLayers
from trl_ext.utils.devices import upload, upload_arrays
from trl_ext.utils.images import find_images, has_images, prompt_with_images
from trl_ext.utils.packed import as_array
from trl_ext.utils.patching import patch_attributes

HeadCallback = Callable[[HeadInputs, GatherWeights, Tensor], None]
"""A function that is called from inside the model's head, where even a sharded model has gathered the head's weight.

Its last argument is a `(B, width)` tensor with the index of each completion token in the hidden states.
"""
_Rearrange = Callable[[Tensor], Tensor]
"""Converts per-token values from the layout in which the model ran to `(B, width)`."""

_PROBE_LOGITS = (-4096.0, -32.0, -1.0, 1.0, 4.0, 32.0, 4096.0)
"""Raw logits that are below the usual soft caps, near them, and far beyond them. Each is exact in half precision."""
_PROBE_TOLERANCE = 0.02
"""A model may scale and cap its logits in bf16. That rounds up to five times, each time by at most 2⁻⁸."""
_CACHED_DATASET_ROWS = 32


class ForwardRunner:
    """Runs a model on rollouts, with the fast paths that are on, and otherwise as TRL would."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.compiled_layers = CompiledLayers(backend)
        self.images = ImageStore(backend.trainer_info)
        self.head = OnePassHead(backend)
        self.sampler = Sampler(backend.policy.model)
        self.paths = FastPaths()
        """The run's fast paths. `Session` sets them after the self-test."""

    def run(
        self,
        model: Model,
        inputs: Sequence[RolloutInput],
        width: int,
        paths: Container[str] | None = None,
        aux_loss: bool = False,
        image_input: RolloutInput | None = None,
        head_callback: HeadCallback | None = None,
        head_observer: HeadCallback | None = None,
    ) -> ForwardOutput:
        """Run one forward pass, and return the completions' log-probs and entropy as `(B, width)` tensors.

        Args:
            width: At least the length of the longest completion.
            paths: The fast paths to use in place of the run's. The layers are then not compiled.
            aux_loss: Whether to return the router loss of a mixture of experts too.
            image_input: Any input of the batch that has an image, if one does. The pass is then padded, and never
                packed. Every rank must run the vision layers, since ranks share weights or gradients. So a rank whose
                own inputs have no image also runs this one, as a dummy.
            head_callback: Is called from inside the head. The head then uses trl-ext's kernel, whatever `paths` says.
            head_observer: Is called in the same way, but leaves the choice of the kernel alone.
        """
        callbacks = [callback for callback in (head_callback, head_observer) if callback]
        with self.head.use_kernel() if head_callback else nullcontext():
            return self._run_turns(model, inputs, width, paths, aux_loss, image_input, callbacks)

    def _run_turns(
        self,
        model: Model,
        inputs: Sequence[RolloutInput],
        width: int,
        paths: Container[str] | None,
        aux_loss: bool,
        image_input: RolloutInput | None,
        callbacks: Sequence[HeadCallback],
    ) -> ForwardOutput:
        """Run inputs that may have several sequences each, and a dummy image if this rank needs one."""
        any_images = any(item.images for item in inputs)
        paths = self.paths if paths is None else paths
        if image_input or any_images:
            paths = ["one_pass_head"] if "one_pass_head" in paths else []
        dummy = image_input if self._backend.ranks.count > 1 and not any_images else None
        if not dummy and not any(item.turns for item in inputs):
            return self._run_sequences(model, inputs, width, paths, aux_loss, callbacks)

        # An episode whose turns had prompts of their own runs as one sequence for each turn.
        turns_by_input = [item.sequences() for item in inputs]
        sequences = [sequence for turns in turns_by_input for _, sequence in turns]
        if dummy:
            sequences.append(dummy.sequences()[0][1])
        longest = max(1, *(len(sequence.completion_ids) for sequence in sequences))
        join_turns = _make_turn_joiner(turns_by_input, longest, width)

        def join(callback: HeadCallback) -> HeadCallback:
            return lambda head, gather_weights, hidden_index: callback(head, gather_weights, join_turns(hidden_index))

        output = self._run_sequences(model, sequences, longest, paths, aux_loss, list(map(join, callbacks)))
        return ForwardOutput(join_turns(output.logps), join_turns(output.entropy), output.aux_loss)

    def can_pack(self, inputs: Iterable[RolloutInput]) -> bool:
        """Return whether the passes over these inputs are packed: `shared_prompt` is on, and none has an image."""
        return "shared_prompt" in self.paths and find_input_with_image(inputs) is None

    def attention_context(self, model: Model, packed: bool) -> AbstractContextManager[None]:
        """Return a context in which the model uses the same attention as in `run`, for the backward pass."""
        return route_attention(self._backend.policy.unwrap(model)) if packed else nullcontext()

    def _run_sequences(
        self,
        model: Model,
        inputs: Sequence[RolloutInput],
        width: int,
        paths: Container[str],
        aux_loss: bool,
        callbacks: Sequence[HeadCallback],
    ) -> ForwardOutput:
        """Run inputs that are each a single sequence, either padded or packed."""
        self._check_images_present(inputs)
        with self.head.use_kernel() if "one_pass_head" in paths else nullcontext():
            if "shared_prompt" not in paths:
                return self._run_padded(model, inputs, width, aux_loss, callbacks)
            unwrapped = self._backend.policy.unwrap(model)
            layers = self.compiled_layers.use(unwrapped) if paths is self.paths else nullcontext()
            with route_attention(unwrapped), layers:
                return self._run_packed(model, inputs, width, callbacks)

    def _run_padded(
        self,
        model: Model,
        inputs: Sequence[RolloutInput],
        width: int,
        aux_loss: bool,
        callbacks: Sequence[HeadCallback],
    ) -> ForwardOutput:
        """Run a tensor with one row for each input: its left padding, its prompt, its completion, and right padding."""
        device, pad_id = self._backend.device, self._backend.generation.tokenizer.pad_token_id
        starts = [item.left_pad + len(item.prompt_ids) for item in inputs]  # of the completions
        multiple = self._backend.args.pad_to_multiple_of or 1
        ends = [start + max(len(item.completion_ids), 1) for start, item in zip(starts, inputs, strict=True)]
        length = math.ceil(max(*ends, min(starts) + width) / multiple) * multiple
        ids, attended = np.full((len(inputs), length), pad_id), np.zeros((len(inputs), length), dtype=np.int64)
        for i, (item, start) in enumerate(zip(inputs, starts, strict=True)):
            end = start + len(item.completion_ids)
            ids[i, item.left_pad : end] = as_array(item.prompt_ids + item.completion_ids, np.int64)
            attended[i, item.left_pad : end] = 1
        images = [self.images.open(item.images) for item in inputs]

        # The model scores every column after the shortest prompt. `index` says where each completion is among them.
        num_scored = length - min(starts)
        index = np.array(starts)[:, None] - min(starts) + np.arange(width)
        input_ids, attention_mask, columns, in_range = upload_arrays(
            [ids, attended, index.clip(max=num_scored - 1), index < num_scored], device
        )

        def select_completions(values: Tensor) -> Tensor:
            return values.to(device).gather(1, columns) * in_range

        is_scored, num_tokens = attention_mask[:, -num_scored:], int(attended[:, -num_scored:].sum())
        with self._install_callbacks(callbacks, is_scored, num_tokens, select_completions):
            output = self._backend.policy.forward_padded(model, input_ids, attention_mask, num_scored, aux_loss, images)
        return ForwardOutput(select_completions(output.logps), select_completions(output.entropy), output.aux_loss)

    def _run_packed(
        self, model: Model, inputs: Sequence[RolloutInput], width: int, callbacks: Sequence[HeadCallback]
    ) -> ForwardOutput:
        """Run all the inputs as one sequence, in which each prefix that they share appears once."""
        packed = PackedSequence(inputs, self._backend.device, width)
        model_kwargs = {"input_ids": packed.ids, "position_ids": packed.positions, "trl_ext_layout": packed}
        in_completion = packed.completion_index >= 0

        def select_completions(values: Tensor) -> Tensor:
            return torch.where(in_completion, values.flatten()[packed.completion_index], 0)

        is_scored = packed.labels != IGNORE_INDEX
        with self._install_callbacks(callbacks, is_scored, packed.num_labels, select_completions):
            output = self._backend.policy.forward_packed(model, packed.labels, model_kwargs)
        return ForwardOutput(select_completions(output.logps), select_completions(output.entropy))

    @contextmanager
    def _install_callbacks(
        self, callbacks: Sequence[HeadCallback], is_scored: Tensor, num_tokens: int, select_completions: _Rearrange
    ) -> Iterator[None]:
        """Have the head call the callbacks, in the one forward pass that the block runs.

        Args:
            is_scored: Marks the positions whose hidden states the head gets. It gets them in row-major order.
            num_tokens: The number of those positions.
            select_completions: Converts a tensor of the shape of `is_scored` to `(B, width)`.

        Raises:
            UsageError: The pass did not call the head exactly once, with that many tokens.
        """
        if not callbacks:
            yield
            return
        hidden_index, tokens_per_call = select_completions(is_scored.flatten().cumsum(0).view_as(is_scored) - 1), []

        def observe(head: HeadInputs, gather_weights: GatherWeights) -> None:
            tokens_per_call.append(len(head.hidden))
            for callback in callbacks if tokens_per_call == [num_tokens] else ():
                callback(head, gather_weights, hidden_index)

        with self._backend.policy.observe_head(observe):
            yield
        if tokens_per_call != [num_tokens]:
            raise UsageError(
                "Comparing two models, and normalising over vLLM's candidate sets, both happen inside TRL's language "
                "model head, but this trainer computes log-probs in another way. Do not override how "
                "trl_ext.GRPOTrainer computes them."
            )

    def _check_images_present(self, inputs: Sequence[RolloutInput]) -> None:
        """Refuse a prompt that has image tokens but no image. The model would silently treat those tokens as text."""
        image_token = getattr(self._backend.generation.processor, "image_token_id", None)
        if image_token is not None and any(not item.images and image_token in item.prompt_ids for item in inputs):
            raise UsageError(
                "A rollout's prompt has image tokens, but the rollout has no image. Put the images into the "
                "dataset's `image` or `images` column. A plugin that builds a Rollout must copy its `images` too."
            )


def find_input_with_image(inputs: Iterable[RolloutInput]) -> RolloutInput | None:
    """Return the first input that has an image, or None."""
    return next((item for item in inputs if item.images), None)


def _make_turn_joiner(
    turns_by_input: Sequence[Sequence[tuple[int, RolloutInput]]], turn_width: int, width: int
) -> _Rearrange:
    """Return a function that joins the values of separately run turns into one row for each input.

    The function maps `(sequences, turn_width)` to `(B, width)`, with 0 between the turns.

    Args:
        turns_by_input: For each input, its sequences, each with the position in the completion at which it starts.
    """
    source_index, offset = torch.full((len(turns_by_input), width), -1), 0
    for i, turns in enumerate(turns_by_input):
        for start, sequence in turns:
            length = len(sequence.completion_ids)
            source_index[i, start : start + length] = torch.arange(offset, offset + length)
            offset += turn_width

    def join_turns(values: Tensor) -> Tensor:
        index = upload(source_index, values.device)
        return torch.where(index >= 0, values.flatten()[index.clamp(min=0)], 0)

    return join_turns


class OnePassHead:
    """Has TRL's head compute log-probs with trl-ext's kernel, which never builds the full logits."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def use_kernel(self) -> AbstractContextManager[None]:
        """Return a context in which forward passes use the kernel. The backward pass may run after it has ended."""
        return self._backend.policy.use_head_kernel(trainable_head)

    @torch.no_grad()
    def check_logit_transform(self, model: Model, ids: tuple[int, ...]) -> None:
        """Check that the model scales and caps its logits as the kernel does, and changes them in no other way.

        Only large logits reveal a soft cap, so fixed values stand in for the head's output.

        Raises:
            NotImplementedError: The model's logits differ from the kernel's.
        """
        policy, input_ids = self._backend.policy, torch.tensor([ids], device=self._backend.device)
        transform = self._capture_logit_transform(model, input_ids)
        raw = torch.tensor(_PROBE_LOGITS, device=input_ids.device)
        head = policy.unwrap(model).get_output_embeddings()
        with patch_attributes(head, forward=lambda hidden: raw.repeat(*hidden.shape[:-1], 1)), policy.autocast():
            logits = model(input_ids=input_ids, use_cache=False).logits[0, -1].float() / policy.temperature
        capped = raw if transform.cap is None else transform.cap * (raw / transform.cap).tanh()
        if not torch.allclose(logits, transform.scale * capped, rtol=_PROBE_TOLERANCE):
            raise NotImplementedError("the model does not scale and cap its logits as its config says")

    def _capture_logit_transform(self, model: Model, input_ids: Tensor) -> LogitTransform:
        """Run the model once, and return the scale and cap that TRL's head passes to the kernel."""
        transforms = []

        def capture(
            hidden: Tensor,
            weight: Tensor,
            targets: Tensor,
            bias: Tensor | None,
            transform: LogitTransform,
            gather_weights: GatherWeights,
        ) -> tuple[Tensor, Tensor]:
            transforms.append(transform)
            return hidden.new_zeros(len(targets)), hidden.new_zeros(len(targets))

        with self._backend.policy.use_head_kernel(capture):
            self._backend.policy.forward_packed(model, input_ids, {"input_ids": input_ids})
        return transforms[0]


class ImageStore:
    """Converts images to the keys that rollouts hold, and back, so that buffers and checkpoints stay small.

    The key of a training set image is its row and its index in that row. A path or a URL is its own key. The key of any
    other image, such as one from a tool, is its PNG encoding.
    """

    def __init__(self, trainer_info: TrainerInfo) -> None:
        self._trainer_info = trainer_info
        self.start_batch()

    def start_batch(self) -> None:
        """Forget the previous batch's images."""
        self._keys_by_digest: dict[bytes, ImageKey] = {}
        self._dataset_images = lru_cache(_CACHED_DATASET_ROWS)(self._read_dataset_images)

    def index_dataset_images(self, groups: Iterable[Group]) -> None:
        """Look up these groups' images in the training set, so that `to_keys` recognises them.

        They are read from the dataset and not from the groups, since a plugin may have changed a group's row.
        """
        dataset = self._trainer_info.train_dataset
        size = len(dataset) if isinstance(dataset, Sized) else 0
        for group in groups:
            if has_images(group.row) and 0 <= group.prompt_id < size:
                for index, image in enumerate(self._dataset_images(group.prompt_id)):
                    if isinstance(image, str):
                        continue
                    digest = _digest_image(to_pil_image(image))
                    # This also replaces a PNG key, which the image may have got during `shape_requests`.
                    if not isinstance(self._keys_by_digest.get(digest), tuple):
                        self._keys_by_digest[digest] = (group.prompt_id, index)

    def to_keys(self, images: Sequence[Any]) -> tuple[ImageKey, ...]:
        return tuple(image if isinstance(image, str) else self._to_key(to_pil_image(image)) for image in images)

    def open(self, keys: Sequence[ImageKey]) -> list[Any]:
        """Return the image of each key. A path or a URL is returned as it is, for the processor to load."""
        return [self._open_key(key) for key in keys]

    def _to_key(self, image: Any) -> ImageKey:
        digest = _digest_image(image)
        if digest not in self._keys_by_digest:
            self._keys_by_digest[digest] = encode_png(image)
        return self._keys_by_digest[digest]

    def _open_key(self, key: ImageKey) -> Any:
        if isinstance(key, str):
            return key
        if isinstance(key, bytes):
            return decode_png(key)
        prompt_id, index = key
        return self._dataset_images(prompt_id)[index]

    def _read_dataset_images(self, prompt_id: int) -> list[Any]:
        return find_images(prompt_with_images(self._trainer_info.train_dataset[prompt_id]))


def _digest_image(image: Any) -> bytes:
    return xxhash.xxh3_128_digest(repr((image.mode, image.size, image.getpalette())).encode() + image.tobytes())
