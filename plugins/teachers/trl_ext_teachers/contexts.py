"""Builds the teacher's prompt: the rollout's own prompt, with a note appended to its last message."""

from collections.abc import Sequence
from typing import NamedTuple

from trl_ext import Group, Prompt, Rollout, Run, UsageError, prompts

Ids = tuple[int, ...]

_LEAST_OF_A_NOTE = 16
"""A note that would have to be shortened to fewer tokens than this is useless to the teacher."""


class _Parts(NamedTuple):
    """The ids of a teacher's prompt. `closing` ends the last message, and holds the assistant's header."""

    opening: Ids
    note: Ids
    closing: Ids


def teacher_context(run: Run, group: Group, row: Rollout, note: str, limit: int) -> Ids | None:
    """Return the rollout's prompt with the note, in at most `limit` tokens, or None if the note has no room.

    A note that is too long is shortened in the middle, which keeps its label, its final answer and the assistant's
    header.
    """
    opening, added, closing = _parts(run, group.prompt, row.prompt_ids, note)
    room = limit - len(row.prompt_ids)
    run.log("notes_cut", len(added) > room, total=True)
    if len(added) <= room:
        whole = _tokenized_whole(run, group.prompt, row, note)
        return whole if whole and len(whole) <= limit else opening + added + closing
    run.warn(
        f"a teacher's prompt is longer than max_prompt_tokens ({limit}), so its note is shortened, or the rollout is "
        f"skipped. Raise that limit. The metric {run.name}/notes_cut counts these prompts."
    )
    if room < _LEAST_OF_A_NOTE:
        run.explain_idle(f"the prompts left the teacher's note no room within max_prompt_tokens ({limit})")
        return None
    start = room // 2
    return opening + added[:start] + added[start - room :] + closing


def _tokenized_whole(run: Run, prompt: Prompt, row: Rollout, note: str) -> Ids | None:
    """Tokenize the dataset's prompt and the note together, since a token may span both.

    Return None if the rollout's prompt cannot be rebuilt from the dataset's, as with images or an environment.
    """
    is_rendered = isinstance(prompt, str) and run.quote(prompt) != prompt
    if row.images or is_rendered or tuple(run.tokenize(prompt)) != row.prompt_ids:
        return None
    return tuple(run.tokenize(prompts.with_question(prompt, f"{prompts.question_of(prompt)}\n\n{note}")))


def _parts(run: Run, prompt: Prompt, ids: Ids, note: str) -> _Parts:
    """Insert the note into the rollout's prompt ids, which include any observation, tools and image tokens."""
    try:
        added, closing = _ending_a_message(run, [{"role": "user", "content": ""}], note)
    except ValueError:  # the tokenizer has no chat template
        added, closing = (), ()
    if added and ids[len(ids) - len(closing) :] == closing:
        return _Parts(ids[: len(ids) - len(closing)], added, closing)
    if isinstance(prompt, str):
        start = len(run.tokenize("a"))
        return _Parts(ids, tuple(run.tokenize(f"a\n\n{note}\n\n")[start:]), ())
    raise UsageError(
        f"a rollout's prompt ends in {run.decode(ids[-8:])!r}, which is not how the chat template ends a user "
        "message, so there is no place for the teacher's note. End each prompt with a user message, and have any "
        "rollout_func use the trainer's chat template and chat_template_kwargs."
    )


def _ending_a_message(run: Run, chat: Prompt, note: str) -> tuple[Ids, Ids]:
    """Return the ids of the note at the end of a user message, and the ids that the chat template adds after it."""
    one, other, noted = (run.tokenize(prompts.with_question(chat, text)) for text in ("a", "b", f"a\n\n{note}"))
    closing = _shared_end(one, other)
    return tuple(noted[len(one) - closing : len(noted) - closing]), tuple(one[len(one) - closing :])


def _shared_end(one: Sequence[int], other: Sequence[int]) -> int:
    """Return the length of the two sequences' common suffix."""
    length = 0
    while length < min(len(one), len(other)) and one[-1 - length] == other[-1 - length]:
        length += 1
    return length
