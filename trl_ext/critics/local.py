"""Decodes a local critic's reply with the markers of its reasoning, so that the reasoning can be left out.

The critics that run in the training process.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PrivateAttr

from trl_ext import prompts
from trl_ext.api.run import Run
from trl_ext.api.types import Request
from trl_ext.checkpoint import manifest
from trl_ext.critics.base import (
    ATTEMPT_FIELDS,
    CRITIQUE_TOKENS,
    CUT_OFF_MESSAGE,
    Attempt,
    Critic,
    PromptedCritic,
    Review,
)
from trl_ext.errors import UsageError
from trl_ext.rewards.reasoning import REASONING_MARKERS, marker_opened_by_prompt
from trl_ext.utils.imports import load_object
from trl_ext.utils.text import escape_control_tokens

_ALL_MARKERS = " ".join(chain(*REASONING_MARKERS.items()))
_PROMPT_TAIL = 32  # tokens, which is room for any marker


class ReplyDecoder:
    """Keeps what plain decoding loses: a marker that the prompt ends with, and markers that are special tokens."""

    def __init__(self, vocabulary: Mapping[str, int]) -> None:
        self._pieces = {index: token for token, index in vocabulary.items() if token in _ALL_MARKERS}
        self.has_markers = any(marker in vocabulary for marker in REASONING_MARKERS)
        """Whether the vocabulary has a token that opens reasoning."""

    def decode(self, prompt_ids: Sequence[int], ids: Sequence[int], decode: Callable[[list[int]], str]) -> str:
        """Return the reply's text. `decode` is the tokenizer's, and drops special tokens."""
        dropped = {index: token for index, token in self._pieces.items() if not decode([index])}

        def spell(tokens: Sequence[int]) -> str:
            runs = groupby(tokens, key=dropped.__contains__)
            return "".join("".join(dropped[i] for i in run) if special else decode(list(run)) for special, run in runs)

        return marker_opened_by_prompt(spell(prompt_ids[-_PROMPT_TAIL:])) + spell(ids)


_REASONING_TOKENS = 8192


def _default_limit(run: Run) -> int:
    """Return room for a critique, after reasoning or a rewritten response as long as a completion of the policy."""
    return CRITIQUE_TOKENS + int(run.args.max_completion_length or _REASONING_TOKENS)


class TemplateCritic(Critic):
    """Fills a template in with the attempt's `fields`, and asks no model."""

    template: Annotated[str, prompts.fields(optional=ATTEMPT_FIELDS)] = "{verdict}"

    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        return [self.template.format_map(attempt.fields) for attempt in attempts]


class PolicyCritic(PromptedCritic):
    """Asks the policy, as it is at this step."""

    _sees_images: bool = PrivateAttr(True)

    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        requests = []
        for attempt in attempts:
            # Without the task's system message, which asks for an answer and not for a critique.
            prompt = prompts.with_question(attempt.group.prompt[-1:], self._ask(attempt, run))
            requests.append(Request(prompt, max_tokens=self.max_tokens or _default_limit(run)))
        decoder = ReplyDecoder(run.vocabulary)
        return [
            decoder.decode(row.prompt_ids, row.completion_ids, run.decode)
            if row.finished
            else ValueError(CUT_OFF_MESSAGE)
            for row in run.generate(requests)
        ]


def _load_if_named(function: object) -> object:
    return load_object(function) if isinstance(function, str) else function


class FunctionCritic(Critic):
    function: Annotated[Callable[..., Any], BeforeValidator(_load_if_named)]

    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        return run.once(lambda: [self._call(attempt) for attempt in attempts])

    def _call(self, attempt: Attempt) -> Any:
        try:
            return self.function(**attempt.fields, row=attempt.group.row)
        except Exception as error:  # the user's code; a plain error can be sent to the other ranks
            return RuntimeError(f"{type(error).__name__}: {error}")


def _cannot_load(name: str, error: Exception) -> UsageError:
    return UsageError(f"cannot load the critic's model {name!r}: {str(error).strip().splitlines()[0]}")


class FrozenCritic(PromptedCritic):
    """A frozen transformers model on the first rank. It decodes greedily, so it needs no random state."""

    device: str | None = None
    """By default, that of training."""
    batch_size: int = Field(8, ge=1)

    _loaded: tuple[Any, Any, ReplyDecoder] | None = PrivateAttr(None)

    def check(self, run: Run) -> None:
        import transformers

        if transformers.integrations.is_deepspeed_zero3_enabled():
            raise UsageError("under ZeRO-3 a critic's model cannot run on one rank. Serve it, and use an `endpoint`.")

    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        asked = [self._ask(attempt, run) for attempt in attempts]

        def write_all() -> list[Review]:
            self._loaded = self._loaded or self._load(run)
            reviews = []
            for start in range(0, len(asked), self.batch_size):
                reviews += self._write(asked[start : start + self.batch_size], *self._loaded, run)
            return reviews

        return run.once(write_all)

    @abstractmethod
    def _source(self, run: Run) -> tuple[str, dict[str, Any]]:
        """The model's folder or hub id, and further arguments for loading it."""

    def _load(self, run: Run) -> tuple[Any, Any, ReplyDecoder]:
        """The tokenizer, the model and a decoder. Loading them leaves the run's random state as it was."""
        import torch
        import transformers

        name, source = self._source(run)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", **source)
            kind = type(transformers.AutoConfig.from_pretrained(name, **source))
            loader = transformers.AutoModelForCausalLM
            is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if not is_causal and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                loader = transformers.AutoModelForImageTextToText
            with torch.random.fork_rng(devices=[]):
                model = loader.from_pretrained(name, **source)
        except (OSError, ValueError) as error:
            raise _cannot_load(name, error) from None
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer, model, ReplyDecoder(tokenizer.get_vocab())

    def _write(self, asked: Sequence[str], tokenizer: Any, model: Any, decoder: ReplyDecoder, run: Run) -> list[Review]:
        """The model's replies to one batch of requests, or the same error for each."""
        device = self.device or run.args.device
        reasons = decoder.has_markers or any(
            marker in str(tokenizer.chat_template) for marker in chain(*REASONING_MARKERS.items())
        )
        model = model.to(device)
        if str(device).startswith("cpu"):
            model = model.float()
        texts = [escape_control_tokens(text, tokenizer) for text in asked]
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        inputs = tokenizer(texts, padding=True, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
        try:
            output = model.generate(
                input_ids=inputs["input_ids"].to(device),
                attention_mask=inputs["attention_mask"].to(device),
                do_sample=False,
                max_new_tokens=self.max_tokens or _default_limit(run) + _REASONING_TOKENS * reasons,
                pad_token_id=tokenizer.pad_token_id,
            )
        except (RuntimeError, IndexError) as error:  # out of memory, or of positions
            return [RuntimeError(str(error).partition("\n")[0])] * len(asked)
        stops = model.generation_config.eos_token_id
        ends = {tokenizer.pad_token_id, *(stops if isinstance(stops, list) else [stops])}
        start, decode = inputs["input_ids"].shape[1], partial(tokenizer.decode, skip_special_tokens=True)
        return [
            decoder.decode(ids[:start], ids[start:], decode) if ids[-1] in ends else ValueError(CUT_OFF_MESSAGE)
            for ids in output.tolist()
        ]


class ModelCritic(FrozenCritic):
    """Any transformers model, frozen, on the first rank."""

    model: str

    def check(self, run: Run) -> None:
        import transformers

        super().check(run)
        if run.dataset is None:  # an offline check
            return
        manifest.verify_model(self.model)
        try:
            transformers.AutoConfig.from_pretrained(self.model)
        except Exception as error:  # the hub, the network and each model have errors of their own
            raise _cannot_load(self.model, error) from None

    def _source(self, run: Run) -> tuple[str, dict[str, Any]]:
        return self.model, {}


class InitialCritic(FrozenCritic):
    """A second copy of the model that the run began with, beneath any adapter, on the first rank."""

    def _source(self, run: Run) -> tuple[str, dict[str, Any]]:
        if not run.model_source:
            raise UsageError("the policy came from no folder or hub id, so it cannot be copied. Use a `model` critic.")
        revision = (run.args.model_init_kwargs or {}).get("revision")
        return run.model_source, {"revision": revision, "trust_remote_code": run.args.trust_remote_code}
