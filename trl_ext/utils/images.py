"""Finds the images of a dataset row, and inserts them into its prompt at the places where TRL would."""

from collections.abc import Mapping, Sequence
from typing import Any

Chat = list[dict[str, Any]]


def has_images(row: Mapping[str, Any]) -> bool:
    """Return whether a dataset row has an image column, or a prompt with an image or a placeholder for one."""
    return "image" in row or "images" in row or bool(_image_parts(row.get("prompt")))


def find_images(prompt: Any) -> list[Any]:
    """Return the images in a prompt's messages, in order. Unfilled placeholders are skipped."""
    return [part["image"] for part in _image_parts(prompt) if part.get("image") is not None]


def prompt_with_images(row: Mapping[str, Any]) -> str | Chat:
    """Return a dataset row's prompt, with the images from its `image` or `images` column inserted.

    An environment allows rows without a prompt. Such a row gets one empty user message.
    """
    prompt: str | Chat = row.get("prompt", [{"role": "user", "content": ""}])
    images = row["images"] if "images" in row else [row.get("image")]
    images = [image for image in images or () if image is not None]
    if not images or isinstance(prompt, str):
        return prompt
    return _fill_placeholders(_add_placeholders(prompt, len(images)), images)


def as_content_parts(content: Any) -> list[dict[str, Any]]:
    """Return a message's content as a list of parts, such as `{"type": "text", "text": ...}`."""
    return list(content) if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _add_placeholders(chat: Chat, count: int) -> Chat:
    """Insert `count` image placeholders before the first plain-text user message's text, unless the chat has some."""
    if any(part.get("image") is None for part in _image_parts(chat)):
        return chat
    for i, message in enumerate(chat):
        if message["role"] == "user" and isinstance(message["content"], str):
            content = [*[{"type": "image"}] * count, *as_content_parts(message["content"])]
            return [*chat[:i], {**message, "content": content}, *chat[i + 1 :]]
    return chat


def _fill_placeholders(chat: Chat, images: Sequence[Any]) -> Chat:
    """Return a copy of the chat with the images put into its unfilled placeholders, in order."""
    remaining = list(images)

    def fill(part: dict[str, Any]) -> dict[str, Any]:
        is_placeholder = part.get("type") == "image" and part.get("image") is None
        return {**part, "image": remaining.pop(0)} if is_placeholder and remaining else part

    filled = []
    for message in chat:
        has_parts = isinstance(message.get("content"), list)
        filled.append({**message, "content": list(map(fill, message["content"]))} if has_parts else message)
    return filled


def _image_parts(prompt: Any) -> list[dict[str, Any]]:
    """Return the content parts of type `image` in a prompt, whether or not they are filled."""
    messages = prompt if isinstance(prompt, list | tuple) else []
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    return [part for part in parts if part.get("type") == "image"]
