"""Turns a text into the tokens that the policy would have written for it, from the start of its turn to the end."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2

from trl_ext.api.episodes import Ids, decode_solution_turns
from trl_ext.api.solutions import REASONING_FIELDS
from trl_ext.api.types import Prompt
from trl_ext.errors import UsageError
from trl_ext.rewards.reasoning import REASONING_MARKERS, marker_opened_by_prompt, unclosed_marker
from trl_ext.utils.text_quoting import escape_control_tokens

_QUESTION = {"role": "user", "content": "a question"}
_REPLY, _THOUGHT = "the reply", "the line of thought"


class CompletionEncoder:
    """Writes completions for one tokenizer and chat template. It needs no model.

    Args:
        processor: The tokenizer, or a multimodal model's processor.
        stop_ids: The tokens at which generation ends. If they are not known, any control token counts as one.
        template_kwargs: Further arguments of `apply_chat_template`.
    """

    def __init__(
        self, processor: Any, stop_ids: Collection[int] | None = None, template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._processor, self._tokenizer = processor, getattr(processor, "tokenizer", processor)
        self._template_kwargs = template_kwargs or {}
        self._stop_ids = stop_ids

    def encode(
        self, prompt: Prompt, prompt_ids: Sequence[int], text: str, finished: bool = True, prefix: Sequence[int] = ()
    ) -> list[int]:
        """The ids of `text`, uncut, as they follow the prompt and any prefix. If `finished`, they end the turn."""
        turns = decode_solution_turns(text)
        if turns is None:
            return self._write_text(prompt, prompt_ids, text, finished, prefix)
        if len(turns) > 1 or isinstance(turns[0], str) or turns[0].get("tool_calls"):
            raise UsageError(
                "A solution calls a tool, or is an episode of several turns. Only `tools` or an `environment_factory` "
                "can play it again. Train with those that it was written for, or remove such solutions."
            )
        ids = self._write_message(prompt, prompt_ids, turns[0])
        return ids if finished else ids[: -len(self.end_tokens(prompt, prompt_ids))]

    def _write_text(
        self, prompt: Prompt, prompt_ids: Sequence[int], text: str, finished: bool = True, prefix: Sequence[int] = ()
    ) -> list[int]:
        opener = marker_opened_by_prompt(self._tokenizer.decode(list(prompt_ids[-8:])))
        if opener and text.lstrip().startswith(opener):  # the chat template has opened the reasoning already
            text = text.lstrip().removeprefix(opener).lstrip("\n")
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]

        unclosed = unclosed_marker(opener + self._tokenizer.decode(list(prefix)))
        if finished and unclosed and REASONING_MARKERS[unclosed] not in text:
            ids = (
                self._encode(f"\n{REASONING_MARKERS[unclosed]}\n\n") + ids
            )  # an answer inside a thought is only a guess
        elif not prefix and not opener and self._is_chat(prompt, prompt_ids):
            ids = self._start_of_turn + ids
        return ids + self.end_tokens(prompt, prompt_ids) if finished else ids

    def encode_turns(self, prompt: Prompt, prompt_ids: Sequence[int], solution: str) -> tuple[Ids, ...]:
        """The ids of each turn of a solution. A plain text is one turn. The turns of an episode keep their markup."""
        turns = decode_solution_turns(solution)
        if turns is None:
            return (tuple(self._write_text(prompt, prompt_ids, solution)),)
        ending = self.end_tokens(prompt, prompt_ids)
        return tuple(
            tuple(
                self._ended(self._encode(turn), ending)
                if isinstance(turn, str)
                else self._write_message(prompt, prompt_ids, turn)
            )
            for turn in turns
        )

    def _ended(self, ids: list[int], ending: list[int]) -> list[int]:
        return ids if ids and ids[-1] in (self._stop_ids or ending[-1:]) else ids + ending

    def _write_message(self, prompt: Prompt, prompt_ids: Sequence[int], message: Mapping[str, Any]) -> list[int]:
        """One turn with its reasoning and its calls, as the chat template writes them."""
        message = json.loads(escape_control_tokens(json.dumps(message, ensure_ascii=False), self._tokenizer))
        thought, text, calls = message.get("reasoning") or "", message.get("content") or "", message.get("tool_calls")
        if thought and not (self._is_chat(prompt, prompt_ids) and self._writes_reasoning):
            thought, text = "", f"<think>\n{thought}\n</think>\n\n{text}"
        if not thought and not calls:
            return self._write_text(prompt, prompt_ids, text)

        start, cure = self._render([_QUESTION], add_generation_prompt=True), "Change or remove such solutions"
        try:
            whole = self._render([_QUESTION, _reply(thought, text, calls)])
            lacks_a_call = calls and whole == self._render([_QUESTION, _reply(thought, text, calls[:-1])])
        except jinja2.TemplateError as error:
            raise UsageError(f"The chat template refuses a solution: {error} {cure}.") from None
        if not whole.startswith(start):
            raise UsageError(
                "The chat template does not write a solution's reasoning or calls where the policy's reply starts, as "
                f"when it has closed the reasoning in the prompt. {cure}, or turn thinking on in chat_template_kwargs."
            )
        turn = whole.removeprefix(start)
        if lacks_a_call or thought.strip() not in turn or text.strip() not in turn:
            lost = "a call" if lacks_a_call else "the text beside a call"
            raise UsageError(f"The chat template leaves {lost} out of one of a solution's messages. {cure}.")

        ids, ending = self._encode(turn.rstrip()), self.end_tokens(prompt, prompt_ids)
        stops = self._stop_ids or ending[-1:]
        if calls and not set(ids) & set(stops):  # GLM ends a call only by starting the tool's result
            result = {"role": "tool", "name": calls[0]["function"]["name"], "content": _REPLY}
            after = self._render([_QUESTION, _reply(thought, text, calls), result]).removeprefix(whole)
            ending = [token for token in self._encode(after) if token in stops][:1] or ending
        end = next((i for i, token in enumerate(ids) if token in stops), len(ids))
        return self._ended(ids[: end + 1], ending)

    @cached_property
    def _writes_reasoning(self) -> bool:
        """Whether the chat template has a place of its own for a message's reasoning."""
        return _THOUGHT in self._render([_QUESTION, _reply(_THOUGHT, _REPLY, None)])

    def end_tokens(self, prompt: Prompt, prompt_ids: Sequence[int]) -> list[int]:
        """The tokens with which the policy ends a completion of this prompt."""
        if self._is_chat(prompt, prompt_ids) and self._end_of_turn:
            return self._end_of_turn
        return [self._tokenizer.eos_token_id]

    def _is_chat(self, prompt: Prompt, prompt_ids: Sequence[int]) -> bool:
        """Plain text that holds an end of turn has been through the chat template already."""
        if not isinstance(prompt, str):
            return True
        return self._has_control(prompt_ids[1:]) and any(token in prompt_ids for token in self._end_of_turn)

    def _has_control(self, ids: Sequence[int]) -> bool:
        """Whether any of these is a token that decoding leaves out."""
        return bool(self._tokenizer.decode(list(ids)) != self._tokenizer.decode(list(ids), skip_special_tokens=True))

    @cached_property
    def _start_of_turn(self) -> list[int]:
        """Control tokens that the template puts between the prompt and a reply, such as gpt-oss's final channel."""
        prompt = self._render([_QUESTION], add_generation_prompt=True)
        before_reply = self._render([_QUESTION, {"role": "assistant", "content": _REPLY}]).rpartition(_REPLY)[0]
        opening = before_reply.removeprefix(prompt)
        if not before_reply.startswith(prompt) or any(
            marker in opening for marker in REASONING_MARKERS
        ):  # an empty thought
            return []
        ids = self._encode(opening)
        return ids if self._has_control(ids) else []

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The template's control tokens after a reply, up to the first at which generation stops.

        Phi-3 writes a second end token that the policy never reaches, and GLM ends a turn only by starting the next.
        """
        chat = [_QUESTION, {"role": "assistant", "content": _REPLY}]
        for messages in (chat, [*chat, _QUESTION]):
            _, found, after_reply = self._render(messages).rpartition(_REPLY)
            ending: list[int] = []
            for token in self._encode(after_reply if found else ""):
                is_control = self._has_control([token])
                if is_control if self._stop_ids is None else token in self._stop_ids:
                    return [*ending, token]
                if is_control:
                    ending.append(token)
        return []

    def _render(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False) -> str:
        settings = {**self._template_kwargs, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        if not (settings.get("chat_template") or getattr(self._processor, "chat_template", None)):
            return ""
        chat: Sequence[Mapping[str, Any]] = messages
        if self._processor is not self._tokenizer:  # a processor's template reads a list of parts
            chat = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return str(self._processor.apply_chat_template(list(chat), **settings))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])


def _reply(thought: str, text: str, calls: list[Any] | None) -> dict[str, Any]:
    """An assistant's message without empty fields, since templates ask only whether one is there."""
    optional = dict.fromkeys(REASONING_FIELDS, thought) | {"tool_calls": calls}
    return {"role": "assistant", "content": text} | {name: value for name, value in optional.items() if value}
