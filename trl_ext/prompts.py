"""Helpers that build prompts from templates, for both plain text and chats.

Values that are inserted into a template are quoted, so they cannot introduce control tokens.
"""

from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from pydantic import AfterValidator

from trl_ext.api.run import Run
from trl_ext.api.types import Group, Prompt, Rollout
from trl_ext.utils.images import as_content_parts

__all__ = ["fields", "fill", "last_turn", "question_of", "transcript", "with_question", "with_turns"]

_MAX_OBSERVATION_LENGTH = 2000
"""The number of characters above which `transcript` shortens an observation."""


def fields(*required: str, optional: tuple[str, ...] = ()) -> AfterValidator:
    """Return a validator for a template option, which checks the template's `{name}` fields.

    Use it as in `Annotated[str, fields("critique", optional=("question",))]`. The template must contain every required
    field, and no field that is neither required nor optional.
    """

    def check(template: str) -> str:
        used = set()
        has_formatting = False  # as in {name:>8} or {name!r}
        for _, name, format_spec, conversion in Formatter().parse(template):
            if name is not None:
                used.add(name)
            if format_spec or conversion:
                has_formatting = True
        if has_formatting or not set(required) <= used <= {*required, *optional}:
            raise ValueError(f"It {_describe_fields(required, optional)}; write any other brace twice")
        return template

    return AfterValidator(check)


def _describe_fields(required: tuple[str, ...], optional: tuple[str, ...]) -> str:
    """Describe which fields a template must and may contain."""
    rules = []
    if required:
        rules.append("must contain " + ", ".join(f"{{{name}}}" for name in required))
    if optional:
        rules.append("may contain " + ", ".join(f"{{{name}}}" for name in optional))
    return " and ".join(rules)


def fill(run: Run, template: str, **values: object) -> str:
    """Fill in a template's fields, passing each value through `Run.quote`.

    Only `question` is not quoted, because it comes from the policy's own prompt.
    """
    used = {name for _, name, _, _ in Formatter().parse(template) if name}
    safe = {name: values[name] if name == "question" else run.quote(str(values[name])) for name in used}
    return template.format_map(safe)


def question_of(prompt: Prompt) -> str:
    """Return a plain prompt unchanged, or the text of a chat's last user message."""
    return prompt if isinstance(prompt, str) else message_text(prompt[_last_user_index(prompt)])


def with_question(prompt: Prompt, question: str) -> Prompt:
    """Return the prompt with its question replaced.

    A chat keeps its images, its other messages and any prefilled start of the assistant's reply.
    """
    if isinstance(prompt, str):
        return f"{question}\n\n"
    last = _last_user_index(prompt)
    message = _build_message("user", question, prompt[last])
    images = [part for part in as_content_parts(prompt[last]["content"]) if part["type"] != "text"]
    if images:
        message["content"] = images + message["content"]
    return [*prompt[:last], message, *prompt[last + 1 :]]


def with_turns(prompt: Prompt, response: str, reply: str) -> Prompt:
    """Extend the prompt with the policy's `response` and then the user's `reply`.

    Pass `response` through `Run.quote` first.
    """
    if isinstance(prompt, str):
        return f"{prompt}{response}\n\n{reply}\n\n"
    earlier, last = prompt, prompt[-1]
    if last["role"] == "assistant":  # the prompt prefilled the start of the response
        earlier = prompt[:-1]
        response = message_text(last) + response
    return [*earlier, _build_message("assistant", response, like=last), _build_message("user", reply, like=last)]


def last_turn(run: Run, row: Rollout) -> str:
    """Return the text in which to look for a rollout's answer: its `text`, or an episode's last turn."""
    if row.episode is None:
        return row.text
    return "".join(run.decode(row.completion_ids[turn.start : turn.end]) for turn in row.turns[-1:])


def transcript(run: Run, group: Group, row: Rollout) -> str:
    """Return one of the group's rollouts as text to show in a prompt: its `text`, or an episode turn by turn.

    Text that the policy did not write, such as a tool result or an environment's first observation, has `> ` before
    each line. If such a text is longer than 2,000 characters, its middle is omitted.
    """
    if row.episode is None:
        return row.text
    ids, previous_end = row.completion_ids, 0
    parts = [_block_quote(run.decode(_find_insertion(run.tokenize(group.prompt), row.prompt_ids)))]
    for turn in row.turns:
        parts += [_block_quote(run.decode(ids[previous_end : turn.start])), run.decode(ids[turn.start : turn.end])]
        previous_end = turn.end
    parts.append(_block_quote(run.decode(ids[previous_end:])))
    return "\n".join(part for part in parts if part)


def _find_insertion(before: Sequence[int], after: Sequence[int]) -> Sequence[int]:
    """Return `after` without the prefix and the suffix that it shares with `before`."""
    shortest, start, end = min(len(before), len(after)), 0, 0
    while start < shortest and before[start] == after[start]:
        start += 1
    while start + end < shortest and before[-1 - end] == after[-1 - end]:
        end += 1
    return after[start : len(after) - end]


def _block_quote(text: str) -> str:
    """Format an observation as a block quote, shortened if it is long."""
    text = text.strip()
    if len(text) > _MAX_OBSERVATION_LENGTH:
        half = _MAX_OBSERVATION_LENGTH // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return "\n".join(f"> {line}" for line in text.splitlines())


def message_text(message: Mapping[str, Any]) -> str:
    """Return a message's text, whether its content is a string or a list of parts."""
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _last_user_index(chat: list[dict[str, Any]]) -> int:
    """Return the index of the chat's last user message, or of its last message if the user wrote none."""
    return max((i for i, message in enumerate(chat) if message["role"] == "user"), default=len(chat) - 1)


def _build_message(role: str, text: str, like: Mapping[str, Any]) -> dict[str, Any]:
    """Build a message whose content has the same form as that of `like`: a string, or a list of parts."""
    if isinstance(like["content"], list):
        return {"role": role, "content": [{"type": "text", "text": text}]}
    return {"role": role, "content": text}
