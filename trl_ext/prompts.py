"""Builds prompts from templates, for plain text and chats alike. Whatever is put into a template stays text."""

from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from pydantic import AfterValidator

from trl_ext.api.run import Run
from trl_ext.api.types import Group, Prompt, Rollout
from trl_ext.utils.images import as_content_parts

__all__ = ["fields", "fill", "last_turn", "question_of", "transcript", "with_question", "with_turns"]

_LONGEST_OBSERVATION = 2000  # characters


def fields(*required: str, optional: tuple[str, ...] = ()) -> AfterValidator:
    """Checks an option that is a template, as in `Annotated[str, fields("critique", optional=("question",))]`."""

    def check(template: str) -> str:
        used = set()
        has_formatting = False  # as in {name:>8} or {name!r}
        for _, name, format_spec, conversion in Formatter().parse(template):
            if name is not None:
                used.add(name)
            if format_spec or conversion:
                has_formatting = True
        if has_formatting or not set(required) <= used <= {*required, *optional}:
            raise ValueError(f"It {_rules(required, optional)}; write any other brace twice")
        return template

    return AfterValidator(check)


def _rules(required: tuple[str, ...], optional: tuple[str, ...]) -> str:
    """The fields that a template must and may hold, in words."""
    rules = []
    if required:
        rules.append("must hold " + ", ".join(f"{{{name}}}" for name in required))
    if optional:
        rules.append("may hold " + ", ".join(f"{{{name}}}" for name in optional))
    return " and ".join(rules)


def fill(run: Run, template: str, **values: object) -> str:
    """The template with its fields filled in. Only `question`, which the policy reads anyway, is not quoted."""
    used = {name for _, name, _, _ in Formatter().parse(template) if name}
    safe = {name: values[name] if name == "question" else run.quote(str(values[name])) for name in used}
    return template.format_map(safe)


def question_of(prompt: Prompt) -> str:
    """A plain prompt, or a chat's last user message."""
    return prompt if isinstance(prompt, str) else message_text(prompt[_last_user(prompt)])


def with_question(prompt: Prompt, question: str) -> Prompt:
    """The prompt with another question. A chat keeps its images, its other turns, and any reply that it has begun."""
    if isinstance(prompt, str):
        return f"{question}\n\n"
    last = _last_user(prompt)
    message = _message("user", question, prompt[last])
    images = [part for part in as_content_parts(prompt[last]["content"]) if part["type"] != "text"]
    if images:
        message["content"] = images + message["content"]
    return [*prompt[:last], message, *prompt[last + 1 :]]


def with_turns(prompt: Prompt, response: str, reply: str) -> Prompt:
    """The prompt, the policy's response to it, and a further request. Pass the response through `run.quote`."""
    if isinstance(prompt, str):
        return f"{prompt}{response}\n\n{reply}\n\n"
    earlier, last = prompt, prompt[-1]
    if last["role"] == "assistant":  # the prompt had begun a reply, and the response went on from there
        earlier = prompt[:-1]
        response = message_text(last) + response
    return [*earlier, _message("assistant", response, like=last), _message("user", reply, like=last)]


def last_turn(run: Run, row: Rollout) -> str:
    """The text in which to look for a row's answer: its `text`, or of an episode only the policy's last turn."""
    if row.episode is None:
        return row.text
    return "".join(run.decode(row.completion_ids[turn.start : turn.end]) for turn in row.turns[-1:])


def transcript(run: Run, group: Group, row: Rollout) -> str:
    """A row of the group, as a text to show in a prompt: its `text`, or an episode turn by turn.

    What the policy did not write, such as a tool's result or an environment's first observation, is set off as a
    quotation, with `> ` before each line. Past 2,000 characters, the middle of each is left out.
    """
    if row.episode is None:
        return row.text
    ids, written_to = row.completion_ids, 0
    parts = [_quotation(run.decode(_inserted(run.tokenize(group.prompt), row.prompt_ids)))]
    for turn in row.turns:
        parts += [_quotation(run.decode(ids[written_to : turn.start])), run.decode(ids[turn.start : turn.end])]
        written_to = turn.end
    parts.append(_quotation(run.decode(ids[written_to:])))
    return "\n".join(part for part in parts if part)


def _inserted(before: Sequence[int], after: Sequence[int]) -> Sequence[int]:
    """What is left of `after` without the start and the end that it shares with `before`."""
    shortest, start, end = min(len(before), len(after)), 0, 0
    while start < shortest and before[start] == after[start]:
        start += 1
    while start + end < shortest and before[-1 - end] == after[-1 - end]:
        end += 1
    return after[start : len(after) - end]


def _quotation(text: str) -> str:
    text = text.strip()
    if len(text) > _LONGEST_OBSERVATION:
        half = _LONGEST_OBSERVATION // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return "\n".join(f"> {line}" for line in text.splitlines())


def message_text(message: Mapping[str, Any]) -> str:
    """A message's text, whether its content is a string or a list of parts."""
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _last_user(chat: list[dict[str, Any]]) -> int:
    """The position of a chat's last user message, or else of its last message."""
    return max((i for i, message in enumerate(chat) if message["role"] == "user"), default=len(chat) - 1)


def _message(role: str, text: str, like: Mapping[str, Any]) -> dict[str, Any]:
    """A message whose content has the form of that in `like`: a string, or a list of parts."""
    if isinstance(like["content"], list):
        return {"role": role, "content": [{"type": "text", "text": text}]}
    return {"role": role, "content": text}
