"""From token ids to text.

How many tokens a prompt and its completion may take together, and what happens past that.

Recovers the markers of reasoning that TRL's completions lack.

A chat template may write the opening marker into the prompt, decoding drops markers that are special tokens, and a
tokenizer's response template moves the reasoning into a field of its own.

Turns a text into the tokens that the policy would have written for it, from the start of its turn to the end.

What the trainer does with prompts and completions, for a model whose weights are not loaded.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import numpy as np
import transformers
import trl
from trl import chat_template_utils as templates
from trl.data_utils import prepare_multimodal_messages

from trl_ext.api.episodes import Ids, decode_solution_turns
from trl_ext.api.solutions import REASONING_FIELDS
from trl_ext.api.types import Prompt
from trl_ext.errors import UsageError
from trl_ext.rewards.reasoning import (
    REASONING_MARKERS,
    DecodedText,
    extract_text,
    marker_opened_by_prompt,
    unclosed_marker,
)
from trl_ext.utils.packed import as_array
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.text import escape_control_tokens


def decode_ids(tokenizer: Any, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
    """The tokenizer gets an array. In a list it would check each id's type, which takes longer than decoding it."""
    return str(tokenizer.decode(as_array(ids, np.int64), skip_special_tokens=skip_special_tokens))


class DecodeCache:
    """Keeps the texts that TRL decodes from one batch's completions, so that each completion is decoded only once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids: list[list[int]] = []
        self._texts: list[str] = []

    def record(self) -> AbstractContextManager[None]:
        """Keep the result of the tokenizer's `batch_decode` in the block, unless its class overrides that method."""
        tokenizer = self._tokenizer
        if type(tokenizer).batch_decode is not transformers.PreTrainedTokenizerBase.batch_decode:
            return nullcontext()
        original = tokenizer.batch_decode

        def batch_decode(sequences: Any, *args: Any, **kwargs: Any) -> Any:
            is_list_of_lists = isinstance(sequences, list) and all(isinstance(ids, list) for ids in sequences)
            if not is_list_of_lists or args or kwargs != {"skip_special_tokens": True}:
                return original(sequences, *args, **kwargs)
            self._ids = [list(ids) for ids in sequences]
            self._texts = [decode_ids(tokenizer, ids) for ids in sequences]
            return list(self._texts)

        return patch_attributes(tokenizer, batch_decode=batch_decode)

    def decode(self, completion_ids: Sequence[Sequence[int]]) -> list[str]:
        """Return the completions' texts, without special tokens."""
        if self._ids == completion_ids:  # a user's override may have changed the ids since they were decoded
            return self._texts
        return [decode_ids(self._tokenizer, ids) for ids in completion_ids]


_POSITION_TABLES = {
    *("bart", "bert", "bigbird_pegasus", "biogpt", "blenderbot", "codegen", "ctrl", "gpt2", "gpt_bigcode", "gpt_neo"),
    *("gptj", "marian", "mbart", "mpt", "mvp", "openai-gpt", "opt", "pegasus", "plbart", "roberta"),
}
"""Architectures that look positions up, and fail past the last. A configuration does not say so. Others run on."""


@dataclass(frozen=True)
class ContextLimit:
    tokens: int
    description: str
    """With the key that sets it."""
    is_hard: bool
    """Whether a prompt that fills it ends the run."""
    overflow_effect: str
    """What happens to a completion that reaches it."""
    fix: str = "use a model with a longer context"


def find_context_limit(config: Any, args: Any, vllm_max_length: int | None = None) -> ContextLimit | None:
    """None if the model has no limit, as one with a recurrent state has none. `of_vllm` is known once vLLM runs."""
    if vllm_max_length and args.vllm_mode == "server":
        name = f"the vLLM server's maximum length of {vllm_max_length:,} tokens (--max-model-len)"
        return ContextLimit(vllm_max_length, name, True, "is cut there", "start the server with a longer one")
    config = config.get_text_config()
    key = "max_seq_len" if config.model_type == "mpt" else "max_position_embeddings"
    tokens = _stretched(getattr(config, key, None) or 0, getattr(config, "rope_parameters", None) or {})
    name = f"the model's context of {tokens:,} tokens ({config.attribute_map.get(key, key)})"
    colocated = args.use_vllm and args.vllm_mode == "colocate"
    if colocated and args.vllm_max_model_length:
        name = f"vLLM's maximum length of {args.vllm_max_model_length:,} tokens (vllm_max_model_length)"
        return ContextLimit(args.vllm_max_model_length, name, True, "is cut there", "raise vllm_max_model_length")
    if tokens <= 0:
        return None
    if colocated:
        return ContextLimit(tokens, name, True, "is cut there")
    if config.model_type in _POSITION_TABLES:
        return ContextLimit(tokens, name, True, "is cut there, with the others of its batch")
    if args.use_vllm:  # a server has a maximum of its own, which is the model's unless it was started with another
        return ContextLimit(tokens, name, False, "is cut there, unless the vLLM server allows more")
    return ContextLimit(tokens, name, False, "goes on at positions that the model never learned")


def _stretched(tokens: int, rope: dict[str, Any]) -> int:
    """These kinds of scaling lengthen the context, which max_position_embeddings need not show."""
    if rope.get("rope_type") not in ("dynamic", "linear", "yarn"):
        return tokens
    original = rope.get("original_max_position_embeddings") or tokens
    return max(tokens, int(original * (rope.get("factor") or 1)))


_PROMPT_TAIL = 32  # tokens, which is room for any marker


class ReasoningRestorer:
    """Knows one tokenizer, and the prompts of the rows that are about to be scored."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special_tokens: dict[int, str] = {}
        self._is_kept = np.zeros(0, np.bool_)
        """For each id, whether decoding is known to keep it."""
        self.endings: list[str] = []
        """How each row's prompt ends, as the model saw it."""

    def record_prompts(self, prompt_ids: Sequence[Sequence[int]]) -> None:
        self.endings = [self._tokenizer.decode(list(ids[-_PROMPT_TAIL:])).rstrip() for ids in prompt_ids]

    def endings_of(self, rows: int) -> list[str]:
        """`endings` for so many rows. They are empty if the prompts that were noted are those of other rows."""
        return self.endings if len(self.endings) == rows else [""] * rows

    def restore(self, completions: list[Any], prompts: list[Any], completion_ids: list[Any]) -> list[Any]:
        """Equal completions, in which a text that has lost a marker is a `DecodedText`."""
        rows = zip(completions, prompts, completion_ids, self.endings_of(len(completions)), strict=True)
        return [self._restored(*row) for row in rows]

    def _restored(self, completion: Any, prompt: Any, ids: Sequence[int], ending: str) -> Any:
        if not isinstance(completion, str) and len(completion) != 1:  # tool calls, which TRL has parsed
            return completion
        text = DecodedText(extract_text(completion))
        text.full_text = self._whole(
            completion, ids, marker_opened_by_prompt(ending) or marker_opened_by_prompt(prompt)
        )
        if text.full_text == text:
            return completion
        return text if isinstance(completion, str) else [completion[0] | {"content": text}]

    def _whole(self, completion: Any, ids: Sequence[int], opener: str) -> str:
        """The text, with its lost markers written as `<think>` and `</think>`."""
        text = extract_text(completion)
        message = {} if isinstance(completion, str) else completion[0]
        thought = next((message[field] for field in REASONING_FIELDS if message.get(field)), None)
        if thought is not None:
            return f"<think>{thought}</think>{text}" if text else f"<think>{thought}"

        specials = self._special_tokens_in(ids)
        lost = [
            start
            for start, end in REASONING_MARKERS.items()
            if start == opener or any(s in start + end for s in specials)
        ]
        if not lost:
            return text
        text = decode_ids(self._tokenizer, ids, skip_special_tokens=False)
        if not text.lstrip().startswith(opener):
            text = opener + text
        for start in lost:  # by way of placeholders, since `<think>` itself may be a special token
            text = text.replace(start, "\0<").replace(REASONING_MARKERS[start], "\0>")
        for special in specials:
            text = text.replace(special, "")
        return text.replace("\0<", "<think>").replace("\0>", "</think>")

    def _special_tokens_in(self, ids: Sequence[int]) -> set[str]:
        """The texts of those of the tokens that decoding drops. Each id is decoded once in a run."""
        array = as_array(ids, np.int64)
        if (missing := array.max(initial=0) + 1 - len(self._is_kept)) > 0:
            self._is_kept = np.pad(self._is_kept, (0, missing))
        others = set(array[~self._is_kept[array]].tolist())
        for token in others.difference(self._special_tokens):
            if self._tokenizer.decode([token], skip_special_tokens=True):
                self._is_kept[token] = True
            else:
                self._special_tokens[token] = self._tokenizer.decode([token])
        return {self._special_tokens.get(token, "") for token in others} - {""}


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


_TEMPLATE_CURE = "Use a model that was made for tools, or save a copy with a template that TRL knows (docs/agents.md)."


class TokenizerOnlyTrainer:
    """Stands in for a trainer that has no environments. Its attributes have the names that TRL reads."""

    tools: Sequence[Any] = ()
    environment_factories = chat_template = None

    def __init__(self, config: Any, processing_class: Any, args: Any) -> None:
        self.config, self.processing_class, self.args = config, processing_class, args
        self.chat_template_kwargs = args.chat_template_kwargs or {}
        self._is_vlm = isinstance(processing_class, transformers.ProcessorMixin)
        self.tokenizer = processing_class.tokenizer if self._is_vlm else processing_class
        self._tokenizer = self.tokenizer
        self.encoder = CompletionEncoder(processing_class, template_kwargs=self.chat_template_kwargs)

    def set_tools(self, tools: Sequence[Any], model_name: str) -> None:
        """Describe these tools in every prompt from now on. Refuses a chat template that TRL cannot use with them."""
        self.tools, processor = tools, self.processing_class
        if not templates.supports_tool_calling(processor):
            raise UsageError(f"The chat template of {model_name!r} cannot show calls of tools. {_TEMPLATE_CURE}")
        try:
            if not self._parses_replies:
                templates.add_response_schema(processor)
            if not templates.is_chat_template_prefix_preserving(processor):
                self.chat_template = templates.get_training_chat_template(processor)
        except ValueError:
            raise UsageError(
                f"TRL does not know how the chat template of {model_name!r} writes a call of a tool. {_TEMPLATE_CURE}"
            ) from None

    @property
    def _parses_replies(self) -> bool:
        return any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema"))

    def tokenize(self, prompt: Prompt) -> list[int]:
        prompt_ids, _ = trl.GRPOTrainer._tokenize_prompts(self, [prompt])
        return list(prompt_ids[0])

    def render_prompt_with_images(self, row: Mapping[str, Any]) -> str:
        """The row's prompt as the policy reads it. An image shows as its placeholder."""
        images = row.get("images") or [image for image in [row.get("image")] if image is not None]
        messages = prepare_multimodal_messages(row["prompt"], images)
        settings = {"add_generation_prompt": True, "tokenize": False, "tools": self.tools or None}
        settings |= {"chat_template": self.chat_template, **self.chat_template_kwargs}
        return str(self.processing_class.apply_chat_template(messages, **settings))

    def decode_completion(self, prompt: Prompt, prompt_ids: list[int], ids: list[int]) -> Any:
        """These tokens in the form in which reward functions get them."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        if isinstance(prompt, str):
            return text
        if self._parses_replies:
            return [templates.parse_response(self.tokenizer, ids, prefix=prompt_ids)]
        return [{"role": "assistant", "content": text}]
