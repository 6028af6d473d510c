"""What a vision-language model reads besides token ids, for any rows whose ids already hold their images' tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


class ImageInputs(NamedTuple):
    pixels: dict[str, Tensor]
    """The pixel values, and whatever else the processor says of the images."""
    kinds: dict[str, dict[int, int]]
    """For each input that marks tokens as an image's: the mark of each token id that has one."""

    def marks(self, ids: Tensor) -> dict[str, Tensor]:
        result = {}
        for name, kinds in self.kinds.items():
            result[name] = torch.zeros_like(ids)
            for token, kind in kinds.items():
                result[name].masked_fill_(ids == token, kind)
        return result


def process_images(trainer: Any, images: Sequence[Sequence[Any]]) -> ImageInputs:
    """`images` holds each row's. Processors differ in all else, so this asks for a chat of just those images."""
    chats = [_chat_of(own) for own in images if own]
    processed = trainer.processing_class.apply_chat_template(
        chats,
        chat_template=trainer.chat_template,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True},
        **trainer.chat_template_kwargs,
    )
    ids, pixels, kinds = processed["input_ids"], {}, {}
    for name, value in processed.items():
        if name in _PER_TOKEN:
            kinds[name] = dict(zip(ids[value != 0].tolist(), value[value != 0].tolist(), strict=True))
        elif name not in ("input_ids", "attention_mask"):
            pixels[name] = value
    return ImageInputs(pixels, kinds)


def with_stacked_pixels(fields: dict[str, Any]) -> dict[str, Any]:
    """Some processors, such as Llava's, give a list of arrays, from which TRL's loop of tool calls cannot pick rows."""
    if isinstance(fields.get("pixel_values"), list):
        return fields | {"pixel_values": torch.tensor(np.array(fields["pixel_values"]))}
    return fields


def _chat_of(images: Sequence[Any]) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "."}]}]
