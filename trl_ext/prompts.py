"""Builds prompts from templates, for plain text and chats alike. Whatever is put into a template stays text."""

from collections.abc import Mapping
from string import Formatter
from typing import Any

from pydantic import AfterValidator

from trl_ext.engine.run import Run
from trl_ext.types import Prompt

__all__ = ["fields", "fill", "question_of", "with_question", "with_turns"]


def fields(*required: str, optional: tuple[str, ...] = ()) -> AfterValidator:
    """Checks an option that is a template, as in `Annotated[str, fields("critique", optional=("question",))]`."""

    def check(template: str) -> str:
        parts = [part for part in Formatter().parse(template) if part[1] is not None]
        used = {name for _, name, _, _ in parts}
        if not set(required) <= used <= {*required, *optional} or any(part[2] or part[3] for part in parts):
            must, may = (", ".join(f"{{{name}}}" for name in names) for names in (required, optional))
            rules = [f"must hold {must}"] * bool(must) + [f"may hold {may}"] * bool(may)
            raise ValueError(f"It {' and '.join(rules)}; write any other brace twice")
        return template

    return AfterValidator(check)


def fill(run: Run, template: str, **values: object) -> str:
    """The template with its fields filled in. Only `question`, which the policy reads anyway, is not quoted."""
    used = {name for _, name, _, _ in Formatter().parse(template) if name}
    return template.format_map({k: values[k] if k == "question" else run.quote(str(values[k])) for k in used})


def question_of(prompt: Prompt) -> str:
    """A plain prompt, or a chat's last user message."""
    return prompt if isinstance(prompt, str) else text_of(prompt[_last_user(prompt)])


def with_question(prompt: Prompt, question: str) -> Prompt:
    """The prompt with another question. A chat keeps its other turns, and any reply that it has begun."""
    if isinstance(prompt, str):
        return f"{question}\n\n"
    last = _last_user(prompt)
    return [*prompt[:last], _message("user", question, prompt[last]), *prompt[last + 1 :]]


def with_turns(prompt: Prompt, response: str, reply: str) -> Prompt:
    """The prompt, the policy's response to it, and a further request. Pass the response through `run.quote`."""
    if isinstance(prompt, str):
        return f"{prompt}{response}\n\n{reply}\n\n"
    begun = prompt[-1]["role"] == "assistant"  # the response went on from there
    response = text_of(prompt[-1]) * begun + response
    turns = [_message("assistant", response, prompt[-1]), _message("user", reply, prompt[-1])]
    return [*prompt[: len(prompt) - begun], *turns]


def text_of(message: Mapping[str, Any]) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _last_user(chat: list[dict[str, Any]]) -> int:
    return max((i for i, message in enumerate(chat) if message["role"] == "user"), default=len(chat) - 1)


def _message(role: str, text: str, like: Mapping[str, Any]) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}] if isinstance(like["content"], list) else text}
