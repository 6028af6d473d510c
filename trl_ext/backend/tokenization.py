"""Conversions between text and tokens that must agree with TRL's, and the model's limit on length. None needs weights.

- `ReasoningRestorer` puts back the reasoning markers that TRL's decoded completions lack.
- `CompletionEncoder` turns a text into the tokens that the policy would have written for it.
- `TokenizerOnlyTrainer` tokenises prompts as the trainer would, for the checks that run before the model loads.
- `find_context_limit` says how many tokens a prompt and its completion may have together.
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

_PROMPT_TAIL = 32
"""How many of a prompt's last tokens are searched for a reasoning marker. That is room for any marker."""
_QUESTION = {"role": "user", "content": "a question"}
_REPLY, _REASONING = "the reply", "the line of thought"
"""Sample messages, which are rendered to find out what a chat template writes around them."""
_TOOL_TEMPLATE_FIX = (
    "Use a model that was made for tools, or save a copy with a template that TRL knows (docs/agents.md)."
)
_POSITION_TABLES = {
    *("bart", "bert", "bigbird_pegasus", "biogpt", "blenderbot", "codegen", "ctrl", "gpt2", "gpt_bigcode", "gpt_neo"),
    *("gptj", "marian", "mbart", "mpt", "mvp", "openai-gpt", "opt", "pegasus", "plbart", "roberta"),
}
"""Architectures that look positions up in a table, and fail past its end. A model's config does not reveal this."""

# From tokens to text


def decode_ids(tokenizer: Any, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
    """Decode token ids. They are passed as an array, since checking a list's types takes longer than decoding it."""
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


class ReasoningRestorer:
    """Puts back the reasoning markers that TRL's completions lack, so that a reward can tell reasoning from answer.

    A marker gets lost in three ways. The chat template may write the opening marker into the prompt, decoding drops
    markers that are special tokens, and a tokenizer's response template moves the reasoning into a field of its own.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special_tokens: dict[int, str] = {}
        """The text of each token id that decoding is known to drop."""
        self._is_kept = np.zeros(0, np.bool_)
        """For each token id, whether decoding is known to keep it."""
        self.prompt_endings: list[str] = []
        """The end of each recorded prompt, as the model saw it."""

    def record_prompts(self, prompt_ids: Sequence[Sequence[int]]) -> None:
        """Remember how the prompts end, for the completions that are about to be scored."""
        self.prompt_endings = [self._tokenizer.decode(list(ids[-_PROMPT_TAIL:])).rstrip() for ids in prompt_ids]

    def get_prompt_endings(self, count: int) -> list[str]:
        """Return `count` prompt endings. They are empty if another number of prompts was recorded."""
        return self.prompt_endings if len(self.prompt_endings) == count else [""] * count

    def restore(self, completions: list[Any], prompts: list[Any], completion_ids: list[Any]) -> list[Any]:
        """Return completions that equal the given ones, but where a text that lost a marker is a `DecodedText`."""
        rows = zip(completions, prompts, completion_ids, self.get_prompt_endings(len(completions)), strict=True)
        return [self._restore_one(*row) for row in rows]

    def _restore_one(self, completion: Any, prompt: Any, ids: Sequence[int], prompt_ending: str) -> Any:
        if not isinstance(completion, str) and len(completion) != 1:  # an episode, whose turns TRL has parsed
            return completion
        text = DecodedText(extract_text(completion))
        open_marker = marker_opened_by_prompt(prompt_ending) or marker_opened_by_prompt(prompt)
        text.full_text = self._text_with_markers(completion, ids, open_marker)
        if text.full_text == text:
            return completion
        return text if isinstance(completion, str) else [completion[0] | {"content": text}]

    def _text_with_markers(self, completion: Any, ids: Sequence[int], open_marker: str) -> str:
        """Return the text with its lost markers written as `<think>` and `</think>`.

        `open_marker` is the marker that the prompt leaves open, or an empty string.
        """
        text = extract_text(completion)
        message = {} if isinstance(completion, str) else completion[0]
        reasoning = next((message[field] for field in REASONING_FIELDS if message.get(field)), None)
        if reasoning is not None:
            return f"<think>{reasoning}</think>{text}" if text else f"<think>{reasoning}"

        special_tokens = self._find_special_tokens(ids)
        lost_markers = [
            start
            for start, end in REASONING_MARKERS.items()
            if start == open_marker or any(token in start + end for token in special_tokens)
        ]
        if not lost_markers:
            return text
        text = decode_ids(self._tokenizer, ids, skip_special_tokens=False)
        if not text.lstrip().startswith(open_marker):
            text = open_marker + text
        # The markers become placeholders while the special tokens are removed, since `<think>` may itself be one.
        for start in lost_markers:
            text = text.replace(start, "\0<").replace(REASONING_MARKERS[start], "\0>")
        for token in special_tokens:
            text = text.replace(token, "")
        return text.replace("\0<", "<think>").replace("\0>", "</think>")

    def _find_special_tokens(self, ids: Sequence[int]) -> set[str]:
        """Return the texts of the tokens among `ids` that decoding drops. Each id is looked up only once in a run."""
        array = as_array(ids, np.int64)
        if (missing := array.max(initial=0) + 1 - len(self._is_kept)) > 0:
            self._is_kept = np.pad(self._is_kept, (0, missing))
        candidates = set(array[~self._is_kept[array]].tolist())
        for token in candidates.difference(self._special_tokens):
            if self._tokenizer.decode([token], skip_special_tokens=True):
                self._is_kept[token] = True
            else:
                self._special_tokens[token] = self._tokenizer.decode([token])
        return {self._special_tokens.get(token, "") for token in candidates} - {""}


# From text to tokens


class CompletionEncoder:
    """Turns a text into the tokens that the policy would have written for it, from the start of its turn to the end.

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
        """Return the token ids of a single-turn completion. They are not cut to any length.

        Args:
            text: Plain text, or a single message as `encode_solution_turns` stores it.
            finished: Whether to add the tokens that end the turn.
            prefix: Tokens of the completion that come before the text. They are not part of the result.

        Raises:
            UsageError: If the text is an episode, or a message that the chat template cannot write.
        """
        turns = decode_solution_turns(text)
        if turns is None:
            return self._encode_text(prompt, prompt_ids, text, finished, prefix)
        if len(turns) > 1 or isinstance(turns[0], str) or turns[0].get("tool_calls"):
            raise UsageError(
                "A solution calls a tool, or is an episode of several turns. Only `tools` or an `environment_factory` "
                "can replay it. Train with the tools that it was written for, or remove such solutions."
            )
        ids = self._encode_message(prompt, prompt_ids, turns[0])
        return ids if finished else ids[: -len(self.end_tokens(prompt, prompt_ids))]

    def encode_turns(self, prompt: Prompt, prompt_ids: Sequence[int], solution: str) -> tuple[Ids, ...]:
        """Return the token ids of each turn of a solution. A plain text is one turn.

        A turn that an episode stores as a string is the policy's raw output, so its control tokens are kept.
        """
        turns = decode_solution_turns(solution)
        if turns is None:
            return (tuple(self._encode_text(prompt, prompt_ids, solution)),)
        end_tokens = self.end_tokens(prompt, prompt_ids)
        encoded = []
        for turn in turns:
            if isinstance(turn, str):
                encoded.append(self._ensure_ended(self._encode_raw(turn), end_tokens))
            else:
                encoded.append(self._encode_message(prompt, prompt_ids, turn))
        return tuple(map(tuple, encoded))

    def end_tokens(self, prompt: Prompt, prompt_ids: Sequence[int]) -> list[int]:
        """Return the tokens with which the policy ends a completion of this prompt."""
        if self._is_chat(prompt, prompt_ids) and self._end_of_turn:
            return self._end_of_turn
        return [self._tokenizer.eos_token_id]

    def _encode_text(
        self, prompt: Prompt, prompt_ids: Sequence[int], text: str, finished: bool = True, prefix: Sequence[int] = ()
    ) -> list[int]:
        """Encode plain text. Anything in it that looks like a control token is encoded as ordinary characters."""
        open_marker = marker_opened_by_prompt(self._tokenizer.decode(list(prompt_ids[-8:])))
        if open_marker and text.lstrip().startswith(open_marker):  # the chat template has opened the reasoning already
            text = text.lstrip().removeprefix(open_marker).lstrip("\n")
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]

        unclosed = unclosed_marker(open_marker + self._tokenizer.decode(list(prefix)))
        if finished and unclosed and REASONING_MARKERS[unclosed] not in text:
            # Close the reasoning first, since an answer inside it counts only as a guess.
            ids = self._encode_raw(f"\n{REASONING_MARKERS[unclosed]}\n\n") + ids
        elif not prefix and not open_marker and self._is_chat(prompt, prompt_ids):
            ids = self._start_of_turn + ids
        return ids + self.end_tokens(prompt, prompt_ids) if finished else ids

    def _encode_message(self, prompt: Prompt, prompt_ids: Sequence[int], message: Mapping[str, Any]) -> list[int]:
        """Encode one assistant message, with its reasoning and its tool calls as the chat template writes them."""
        message = json.loads(escape_control_tokens(json.dumps(message, ensure_ascii=False), self._tokenizer))
        reasoning, text, calls = message.get("reasoning") or "", message.get("content") or "", message.get("tool_calls")
        if reasoning and not (self._is_chat(prompt, prompt_ids) and self._template_writes_reasoning):
            reasoning, text = "", f"<think>\n{reasoning}\n</think>\n\n{text}"
        if not reasoning and not calls:
            return self._encode_text(prompt, prompt_ids, text)

        reply, fix = _assistant_message(reasoning, text, calls), "Change or remove such solutions"
        rendered_prompt = self._render([_QUESTION], add_generation_prompt=True)
        try:
            rendered = self._render([_QUESTION, reply])
            omits_call = calls and rendered == self._render(
                [_QUESTION, _assistant_message(reasoning, text, calls[:-1])]
            )
        except jinja2.TemplateError as error:
            raise UsageError(f"The chat template refuses a solution: {error} {fix}.") from None
        if not rendered.startswith(rendered_prompt):
            raise UsageError(
                "The chat template does not write a solution's reasoning or calls where the policy's reply starts, as "
                f"when it has closed the reasoning in the prompt. {fix}, or turn thinking on in chat_template_kwargs."
            )
        turn = rendered.removeprefix(rendered_prompt)
        if omits_call or reasoning.strip() not in turn or text.strip() not in turn:
            omitted = "a call" if omits_call else "the text beside a call"
            raise UsageError(f"The chat template leaves {omitted} out of one of a solution's messages. {fix}.")

        ids, end_tokens = self._encode_raw(turn.rstrip()), self.end_tokens(prompt, prompt_ids)
        stop_ids = self._stop_ids or end_tokens[-1:]
        if calls and not set(ids) & set(stop_ids):  # GLM ends a call only by starting the tool's result
            result = {"role": "tool", "name": calls[0]["function"]["name"], "content": _REPLY}
            after_call = self._render([_QUESTION, reply, result]).removeprefix(rendered)
            end_tokens = [token for token in self._encode_raw(after_call) if token in stop_ids][:1] or end_tokens
        first_stop = next((i for i, token in enumerate(ids) if token in stop_ids), len(ids))
        return self._ensure_ended(ids[: first_stop + 1], end_tokens)

    def _ensure_ended(self, ids: list[int], end_tokens: list[int]) -> list[int]:
        return ids if ids and ids[-1] in (self._stop_ids or end_tokens[-1:]) else ids + end_tokens

    def _is_chat(self, prompt: Prompt, prompt_ids: Sequence[int]) -> bool:
        """Return whether the prompt is a chat. A text with an end-of-turn token is a chat that is already rendered."""
        if not isinstance(prompt, str):
            return True
        return self._has_control_token(prompt_ids[1:]) and any(token in prompt_ids for token in self._end_of_turn)

    def _has_control_token(self, ids: Sequence[int]) -> bool:
        """Return whether decoding leaves out any of these tokens."""
        return bool(self._tokenizer.decode(list(ids)) != self._tokenizer.decode(list(ids), skip_special_tokens=True))

    @cached_property
    def _template_writes_reasoning(self) -> bool:
        """Whether the chat template writes a message's reasoning field."""
        return _REASONING in self._render([_QUESTION, _assistant_message(_REASONING, _REPLY, None)])

    @cached_property
    def _start_of_turn(self) -> list[int]:
        """Control tokens that the template puts between the prompt and a reply, such as gpt-oss's final channel."""
        prompt = self._render([_QUESTION], add_generation_prompt=True)
        before_reply = self._render([_QUESTION, {"role": "assistant", "content": _REPLY}]).rpartition(_REPLY)[0]
        opening = before_reply.removeprefix(prompt)
        is_empty_reasoning = any(marker in opening for marker in REASONING_MARKERS)
        if not before_reply.startswith(prompt) or is_empty_reasoning:
            return []
        ids = self._encode_raw(opening)
        return ids if self._has_control_token(ids) else []

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The template's control tokens after a reply, up to the first at which generation stops.

        Phi-3 writes a second end token that the policy never reaches, and GLM ends a turn only by starting the next.
        """
        chat = [_QUESTION, {"role": "assistant", "content": _REPLY}]
        for messages in (chat, [*chat, _QUESTION]):
            _, found, after_reply = self._render(messages).rpartition(_REPLY)
            control_tokens: list[int] = []
            for token in self._encode_raw(after_reply if found else ""):
                is_control = self._has_control_token([token])
                is_stop = is_control if self._stop_ids is None else token in self._stop_ids
                if is_stop:
                    return [*control_tokens, token]
                if is_control:
                    control_tokens.append(token)
        return []

    def _render(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False) -> str:
        """Apply the chat template. Without a template, return an empty string."""
        settings = {**self._template_kwargs, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        if not (settings.get("chat_template") or getattr(self._processor, "chat_template", None)):
            return ""
        chat: Sequence[Mapping[str, Any]] = messages
        if self._processor is not self._tokenizer:  # a processor's template reads a list of parts
            chat = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return str(self._processor.apply_chat_template(list(chat), **settings))

    def _encode_raw(self, text: str) -> list[int]:
        """Encode a text in which control tokens stand for themselves."""
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])


def _assistant_message(reasoning: str, text: str, calls: list[Any] | None) -> dict[str, Any]:
    """Build a message without empty fields, since templates check only whether a field is present."""
    optional = dict.fromkeys(REASONING_FIELDS, reasoning) | {"tool_calls": calls}
    return {"role": "assistant", "content": text} | {name: value for name, value in optional.items() if value}


class TokenizerOnlyTrainer:
    """Handles prompts and completions as a trainer without environments would, with no model weights loaded.

    It is passed as `self` to TRL's `_tokenize_prompts`, so its attributes have the names that TRL reads.
    """

    tools: Sequence[Any] = ()
    environment_factories = chat_template = None

    def __init__(self, config: Any, processing_class: Any, args: Any) -> None:
        self.config, self.processing_class, self.args = config, processing_class, args
        self.chat_template_kwargs = args.chat_template_kwargs or {}
        self._is_vlm = isinstance(processing_class, transformers.ProcessorMixin)
        self.tokenizer = self._tokenizer = processing_class.tokenizer if self._is_vlm else processing_class
        self.encoder = CompletionEncoder(processing_class, template_kwargs=self.chat_template_kwargs)

    def set_tools(self, tools: Sequence[Any], model_name: str) -> None:
        """Describe these tools in every prompt from now on. Raise if TRL cannot use the chat template with tools."""
        self.tools, processor = tools, self.processing_class
        if not templates.supports_tool_calling(processor):
            raise UsageError(f"The chat template of {model_name!r} cannot show calls of tools. {_TOOL_TEMPLATE_FIX}")
        try:
            if not self._parses_responses:
                templates.add_response_schema(processor)
            if not templates.is_chat_template_prefix_preserving(processor):
                self.chat_template = templates.get_training_chat_template(processor)
        except ValueError:
            raise UsageError(
                f"TRL does not know how the chat template of {model_name!r} writes a call of a tool. "
                f"{_TOOL_TEMPLATE_FIX}"
            ) from None

    @property
    def _parses_responses(self) -> bool:
        return any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema"))

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Return the prompt's token ids, with the chat template applied."""
        prompt_ids, _ = trl.GRPOTrainer._tokenize_prompts(self, [prompt])
        return list(prompt_ids[0])

    def render_prompt_with_images(self, row: Mapping[str, Any]) -> str:
        """Return a dataset row's chat prompt as the policy reads it, with one placeholder for each image."""
        images = row.get("images") or [image for image in [row.get("image")] if image is not None]
        messages = prepare_multimodal_messages(row["prompt"], images)
        settings = {"add_generation_prompt": True, "tokenize": False, "tools": self.tools or None}
        settings |= {"chat_template": self.chat_template, **self.chat_template_kwargs}
        return str(self.processing_class.apply_chat_template(messages, **settings))

    def decode_completion(self, prompt: Prompt, prompt_ids: list[int], ids: list[int]) -> Any:
        """Return a completion's tokens in the form that reward functions get: a text, or a list of one message."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        if isinstance(prompt, str):
            return text
        if self._parses_responses:
            return [templates.parse_response(self.tokenizer, ids, prefix=prompt_ids)]
        return [{"role": "assistant", "content": text}]


# The limit on length


@dataclass(frozen=True)
class ContextLimit:
    """The most tokens that a prompt and its completion may have together, with phrases for messages about it."""

    tokens: int
    description: str
    """A noun phrase that names the limit and the setting behind it."""
    is_hard: bool
    """Whether a prompt that reaches the limit ends the run with an error."""
    overflow_effect: str
    """What happens to a completion that reaches the limit. It is a verb phrase, such as "is cut there"."""
    fix: str = "use a model with a longer context"


def find_context_limit(config: Any, args: Any, vllm_max_length: int | None = None) -> ContextLimit | None:
    """Return the limit that applies to a run, or None if there is none, as for a recurrent model.

    Args:
        config: The model's config.
        args: The `GRPOConfig`.
        vllm_max_length: vLLM's maximum length, which is known only once vLLM is running.
    """
    if vllm_max_length and args.vllm_mode == "server":
        name = f"the vLLM server's maximum length of {vllm_max_length:,} tokens (--max-model-len)"
        return ContextLimit(vllm_max_length, name, True, "is cut there", "start the server with a longer one")
    config = config.get_text_config()
    key = "max_seq_len" if config.model_type == "mpt" else "max_position_embeddings"
    tokens = _apply_rope_scaling(getattr(config, key, None) or 0, getattr(config, "rope_parameters", None) or {})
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


def _apply_rope_scaling(tokens: int, rope: dict[str, Any]) -> int:
    """Return the context length after RoPE scaling, which `max_position_embeddings` does not always include."""
    if rope.get("rope_type") not in ("dynamic", "linear", "yarn"):
        return tokens
    original = rope.get("original_max_position_embeddings") or tokens
    return max(tokens, int(original * (rope.get("factor") or 1)))
