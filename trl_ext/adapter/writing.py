"""Turns a text into the tokens that the policy would have written for it, from the start of its turn to the end."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from trl_ext.episodes import Ids, turns_of_solution
from trl_ext.rewards.reasoning import MARKERS, left_open, opened_by
from trl_ext.types import Prompt

_QUESTION = {"role": "user", "content": "a question"}
_REPLY = "the reply"


class Writer:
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

    def write(
        self, prompt: Prompt, prompt_ids: Sequence[int], text: str, finished: bool = True, prefix: Sequence[int] = ()
    ) -> list[int]:
        """The ids of `text`, uncut, as they follow the prompt and any prefix. If `finished`, they end the turn."""
        opener = opened_by(self._tokenizer.decode(list(prompt_ids[-8:])))
        if opener and text.lstrip().startswith(opener):  # the chat template has opened the reasoning already
            text = text.lstrip().removeprefix(opener).lstrip("\n")
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]

        unclosed = left_open(opener + self._tokenizer.decode(list(prefix)))
        if finished and unclosed and MARKERS[unclosed] not in text:
            ids = self._encode(f"\n{MARKERS[unclosed]}\n\n") + ids  # an answer inside a thought is only a guess
        elif not prefix and not opener and self._is_chat(prompt, prompt_ids):
            ids = self._start_of_turn + ids
        return ids + self.ending(prompt, prompt_ids) if finished else ids

    def turns_of(self, prompt: Prompt, prompt_ids: Sequence[int], solution: str) -> tuple[Ids, ...]:
        """The ids of each turn of a solution. A plain text is one turn. The turns of an episode keep their markup."""
        texts = turns_of_solution(solution)
        if texts is None:
            return (tuple(self.write(prompt, prompt_ids, solution)),)
        ending, turns = self.ending(prompt, prompt_ids), []
        for ids in map(self._encode, texts):
            has_ended = bool(ids) and ids[-1] in (self._stop_ids or ending[-1:])
            turns.append(tuple(ids if has_ended else ids + ending))
        return tuple(turns)

    def ending(self, prompt: Prompt, prompt_ids: Sequence[int]) -> list[int]:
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
        if not before_reply.startswith(prompt) or any(marker in opening for marker in MARKERS):  # an empty thought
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

    def _render(self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = False) -> str:
        settings = {**self._template_kwargs, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        if not (settings.get("chat_template") or getattr(self._processor, "chat_template", None)):
            return ""
        chat: Sequence[Mapping[str, Any]] = messages
        if self._processor is not self._tokenizer:  # a processor's template reads a list of parts
            chat = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return str(self._processor.apply_chat_template(list(chat), **settings))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])
