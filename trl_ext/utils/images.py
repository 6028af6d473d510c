"""Finds the images of a dataset's row, and puts them into its prompt where TRL would."""

from collections.abc import Mapping, Sequence
from typing import Any

Chat = list[dict[str, Any]]


def has_images(row: Mapping[str, Any]) -> bool:
    """Whether the row has a column of images, or a prompt with a place for one."""
    return "image" in row or "images" in row or bool(_image_parts(row.get("prompt")))


def find_images(prompt: Any) -> list[Any]:
    """The images in some messages, in order. A place that has not been filled has none."""
    return [part["image"] for part in _image_parts(prompt) if part.get("image") is not None]


def prompt_with_images(row: Mapping[str, Any]) -> str | Chat:
    """The row's prompt, with the images of its `image` or `images` column in it.

    A row without a prompt, which an environment allows, has one empty message.
    """
    prompt: str | Chat = row.get("prompt", [{"role": "user", "content": ""}])
    images = row["images"] if "images" in row else [row.get("image")]
    images = [image for image in images or () if image is not None]
    if not images or isinstance(prompt, str):
        return prompt
    return _filled(_with_places(prompt, len(images)), images)


def as_content_parts(content: Any) -> list[dict[str, Any]]:
    """A message's content as a list of parts."""
    return list(content) if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _with_places(chat: Chat, count: int) -> Chat:
    """Unless the chat has places for its images, they go before the text of the user's first plain message."""
    if any(part.get("image") is None for part in _image_parts(chat)):
        return chat
    for i, message in enumerate(chat):
        if message["role"] == "user" and isinstance(message["content"], str):
            content = [*[{"type": "image"}] * count, *as_content_parts(message["content"])]
            return [*chat[:i], {**message, "content": content}, *chat[i + 1 :]]
    return chat


def _filled(chat: Chat, images: Sequence[Any]) -> Chat:
    waiting = list(images)

    def fill(part: dict[str, Any]) -> dict[str, Any]:
        is_a_place = part.get("type") == "image" and part.get("image") is None
        return {**part, "image": waiting.pop(0)} if is_a_place and waiting else part

    filled = []
    for message in chat:
        has_parts = isinstance(message.get("content"), list)
        filled.append({**message, "content": list(map(fill, message["content"]))} if has_parts else message)
    return filled


def _image_parts(prompt: Any) -> list[dict[str, Any]]:
    messages = prompt if isinstance(prompt, list | tuple) else []
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    return [part for part in parts if part.get("type") == "image"]
