"""Turns images into the keys that rows carry, and back, so that buffers and checkpoints need hold no pixels."""

import io
from collections.abc import Iterable, Sequence, Sized
from functools import lru_cache
from typing import Any

import xxhash
from transformers.image_transforms import to_pil_image

from trl_ext.api.episodes import ImageKey
from trl_ext.api.types import Group
from trl_ext.backend.records import Facts
from trl_ext.utils.images import find_images, has_images, prompt_with_images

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
